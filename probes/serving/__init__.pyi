from .monitor import Guarded as Guarded, Monitor as Monitor
from .probe_info import info as info
from .scorer import Scorer as Scorer, StreamStatus as StreamStatus
from .terminal_chat import chat as chat
from .vllm_plugin.launch import serve as serve, vllm_arguments as vllm_arguments
