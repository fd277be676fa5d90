from .features import Features as Features, pick_sites as pick_sites
from .guard import (
    Guard as Guard,
    is_deployable as is_deployable,
    probe_to_deploy as probe_to_deploy,
    probes_to_deploy as probes_to_deploy,
    template_options_of as template_options_of,
    validation_loss as validation_loss,
)
from .identity import check_behaviour as check_behaviour, with_reference as with_reference
from .outputs import OutputFolder as OutputFolder, csv_bytes as csv_bytes, local_path as local_path
from .probe import SUFFIX as SUFFIX, Probe as Probe, Probes as Probes, load as load
from .target import Target as Target
from .threshold import Calibration as Calibration
