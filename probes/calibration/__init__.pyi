from .calibrating import calibrate as calibrate
from .settings import CalibrateSettings as CalibrateSettings, negatives_needed as negatives_needed
