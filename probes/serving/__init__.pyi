from .conversation import chat as chat
from .monitor import Monitor as Monitor
from .scorer import Scorer as Scorer
from .streams import Standing as Standing
