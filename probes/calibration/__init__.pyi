from .calibrating import calibrate as calibrate, calibration_of as calibration_of, fresh_negatives as fresh_negatives
from .settings import CalibrateSettings as CalibrateSettings, negatives_needed as negatives_needed
