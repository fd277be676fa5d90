from .adapters import without_adapter as without_adapter
from .configs import caps_attention as caps_attention, context_of as context_of, rope_switch as rope_switch
from .digests import file_digest as file_digest
from .files import adapter_folder as adapter_folder, config_folder as config_folder
from .forward import (
    CPU_BATCH as CPU_BATCH,
    GPU_BATCH as GPU_BATCH,
    Backbone as Backbone,
    Forward as Forward,
    Kept as Kept,
    padded_ids as padded_ids,
)
from .hooks import thread_hook as thread_hook
from .identity import identify as identify, is_adapter_of as is_adapter_of, model_key as model_key
from .language_model import LanguageModel as LanguageModel
from .loading import (
    load_config as load_config,
    load_model as load_model,
    load_tokenizer as load_tokenizer,
    pick_dtype as pick_dtype,
    weight_signature as weight_signature,
)
from .record import (
    RENDERING as RENDERING,
    ModelIdentity as ModelIdentity,
    same_adapter as same_adapter,
    same_model as same_model,
)
from .reference import Reference as Reference, reference_of as reference_of
from .rendering import Renderer as Renderer, transcript as transcript
from .replies import SAMPLING_DEFAULTS as SAMPLING_DEFAULTS
from .site_checks import check_hooks as check_hooks, leaves_activations as leaves_activations
from .sites import (
    cache_keyword as cache_keyword,
    hooked as hooked,
    tap_of as tap_of,
)
from .tokens import Tokens as Tokens, mark_shared as mark_shared
