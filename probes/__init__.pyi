from .calibration.calibrate import calibrate as calibrate
from .core import Probe as Probe, load as load
from .evaluation import EvalSet as EvalSet
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.explain import explain as explain
from .evaluation.score import score as score
from .report.traffic import report_traffic as report_traffic
from .results import Results as Results
from .serving import Monitor as Monitor, Scorer as Scorer, chat as chat, info as info
from .serving.vllm_plugin.launch import serve as serve, vllm_arguments as vllm_arguments
from .training.fit import fit as fit
