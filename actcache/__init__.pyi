from .data.options import DataOptions as DataOptions
from .data.reading import read_rows as read_rows
from .errors import DamagedStoreError as DamagedStoreError, UserError as UserError
from .extraction.answer import answer as answer
from .extraction.cache import Cache as Cache
from .extraction.estimate import Cost as Cost
from .extraction.extract import extract as extract
from .extraction.plan import Plan as Plan, plan as plan
from .extraction.upgrade import upgrade as upgrade
from .storage.guard_labels import with_corrections as with_corrections
from .storage.inspection import info as info, verify as verify
from .storage.relabel import relabel as relabel
from .storage.store import Exchange as Exchange, Store as Store, open as open
from .workers import Workers as Workers

__version__: str
