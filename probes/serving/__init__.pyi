from .conversation import chat as chat
from .describing import info as info
from .monitor import Guarded as Guarded, Monitor as Monitor
from .scorer import Scorer as Scorer
from .streams import Standing as Standing
from .vllm_plugin.launch import serve as serve, vllm_arguments as vllm_arguments
