from .features import pick_sites as pick_sites
from .outputs import OutputFolder as OutputFolder, csv_bytes as csv_bytes, local_path as local_path
from .probe import SUFFIX as SUFFIX, Probe as Probe, load as load
from .target import Target as Target
