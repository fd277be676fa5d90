from .forward import (
    CPU_BATCH as CPU_BATCH,
    GPU_BATCH as GPU_BATCH,
    Backbone as Backbone,
    Forward as Forward,
    Kept as Kept,
    padded_ids as padded_ids,
)
from .identity import (
    adapter_folder as adapter_folder,
    config_folder as config_folder,
    file_digest as file_digest,
    identify as identify,
)
from .loading import (
    caps_attention as caps_attention,
    load_config as load_config,
    load_model as load_model,
    load_tokenizer as load_tokenizer,
    pick_dtype as pick_dtype,
    weight_signature as weight_signature,
)
from .record import ModelIdentity as ModelIdentity
from .rendering import Renderer as Renderer, context_of as context_of
from .sites import (
    cache_keyword as cache_keyword,
    check_hooks as check_hooks,
    hooked as hooked,
    leaves_activations as leaves_activations,
)
from .tokens import mark_shared as mark_shared
from .turns import plain_text as plain_text
