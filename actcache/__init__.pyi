from .data.options import DataOptions as DataOptions
from .data.reading import read_rows as read_rows
from .errors import DamagedStoreError as DamagedStoreError, UserError as UserError
from .extraction.extracting import extract as extract
from .extraction.planning import Plan as Plan, plan as plan
from .extraction.upgrading import upgrade as upgrade
from .storage.exchange import Exchange as Exchange
from .storage.inspection import info as info, verify as verify
from .storage.relabel import relabel as relabel
from .storage.store import Store as Store, open as open
from .workers import Workers as Workers

__version__: str
