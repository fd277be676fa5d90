from .checkpoint import (
    PLAIN_DECODING as PLAIN_DECODING,
    Checkpoint as Checkpoint,
    LanguageModel as LanguageModel,
    load_checkpoint as load_checkpoint,
    load_tokenizer as load_tokenizer,
    with_template as with_template,
)
from .configs import caps_attention as caps_attention, context_of as context_of, rope_switch as rope_switch
from .files import adapter_folder as adapter_folder, config_folder as config_folder
from .forward import (
    CPU_BATCH as CPU_BATCH,
    GPU_BATCH as GPU_BATCH,
    Backbone as Backbone,
    Forward as Forward,
    Kept as Kept,
    padded_ids as padded_ids,
)
from .identity import (
    chat_template_of as chat_template_of,
    file_digest as file_digest,
    identify as identify,
    is_adapter_of as is_adapter_of,
    model_key as model_key,
)
from .loading import (
    load_config as load_config,
    load_model as load_model,
    pick_dtype as pick_dtype,
    weight_signature as weight_signature,
    without_adapter as without_adapter,
)
from .prefixes import running_order as running_order
from .record import (
    RENDERING as RENDERING,
    SAMPLING_DEFAULTS as SAMPLING_DEFAULTS,
    ModelIdentity as ModelIdentity,
    Sampling as Sampling,
    same_adapter as same_adapter,
    same_model as same_model,
    sampling_used as sampling_used,
)
from .reference import Reference as Reference, reference_of as reference_of
from .rendering import Renderer as Renderer, transcript as transcript
from .sites import (
    attention_kernels as attention_kernels,
    cache_keyword as cache_keyword,
    check_hooks as check_hooks,
    hooked as hooked,
    leaves_activations as leaves_activations,
    tap_of as tap_of,
    thread_hook as thread_hook,
    thread_pre_hook as thread_pre_hook,
)
from .tokens import Tokens as Tokens, prompt_length as prompt_length
