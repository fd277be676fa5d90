from .data_file import conversation_number as conversation_number, digest_number as digest_number
from .files import Files as Files, Folder as Folder
from .labels import UNLABELLED as UNLABELLED, cell_text as cell_text, has_marks as has_marks
from .locations import open_files as open_files
from .manifest import Manifest as Manifest
from .memory import (
    CARD_SHARE as CARD_SHARE,
    HOST_SHARE as HOST_SHARE,
    Copies as Copies,
    free_host_memory as free_host_memory,
)
from .reader import Chunk as Chunk, ChunkReader as ChunkReader
from .relabel import opposite_labels_warning as opposite_labels_warning
from .store import Stores as Stores, open_all as open_all
