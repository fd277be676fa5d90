from .datasets import EvalSet as EvalSet
from .direct import score as score
from .evaluating import evaluate as evaluate, write_report as write_report
from .settings import EvalSettings as EvalSettings
