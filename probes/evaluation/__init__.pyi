from .cli import exit_if_refused as exit_if_refused
from .config import DO_NOT_SHIP as DO_NOT_SHIP, EvalSettings as EvalSettings
from .datasets import EvalSet as EvalSet
from .evaluate import write_report as write_report
from .guards import evaluate_guard as evaluate_guard
