from .detector import Detector as Detector, Variant as Variant
from .metrics import METRICS as METRICS, ranking_metrics as ranking_metrics
from .results import AVERAGE as AVERAGE, Results as Results
from .scored import Scored as Scored
