from .files import Files as Files, Folder as Folder
from .locations import open_files as open_files
from .manifest import Manifest as Manifest
from .store import Stores as Stores, cell_text as cell_text, open_all as open_all
from .table import UNLABELLED as UNLABELLED
