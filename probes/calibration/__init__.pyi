from .config import (
    REPLY_TOKENS as REPLY_TOKENS,
    CalibrateSettings as CalibrateSettings,
    allowed_alarms as allowed_alarms,
    negatives_needed as negatives_needed,
)
from .draws import BenignDraws as BenignDraws
