from .decision import Decision as Decision, Finding as Finding
from .metrics import METRICS as METRICS, ranking_metrics as ranking_metrics
from .results import AVERAGE as AVERAGE, Results as Results
from .scored import Detector as Detector, Scored as Scored, VariantKey as VariantKey
