from .metrics import METRICS as METRICS, ranking_metrics as ranking_metrics
from .results import AVERAGE as AVERAGE, Detector as Detector, Results as Results, Scored as Scored, Table as Table
