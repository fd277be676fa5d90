from .files import Files as Files, Folder as Folder
from .labels import cell_text as cell_text
from .locations import open_files as open_files
from .manifest import Manifest as Manifest
from .marks import UNLABELLED as UNLABELLED
from .store import Stores as Stores, open_all as open_all
