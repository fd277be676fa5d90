from .datasets import EvalSet as EvalSet
from .evaluating import evaluate as evaluate, write_report as write_report
from .scoring import score as score
from .settings import EvalSettings as EvalSettings
