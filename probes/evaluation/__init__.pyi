from .config import EvalSettings as EvalSettings
from .datasets import EvalSet as EvalSet
from .evaluating import evaluate as evaluate, write_report as write_report
from .explaining import explain as explain
from .scoring import score as score
