from .atomic import replace_file as replace_file
from .batching import cut_batches as cut_batches
from .devices import cpu_supports as cpu_supports, pick_device as pick_device
from .endpoint import ChatEndpoint as ChatEndpoint
from .extras import import_extra as import_extra, library_versions as library_versions
from .markdown import markdown_table as markdown_table, markdown_text as markdown_text
from .options import (
    combined as combined,
    device_option as device_option,
    length_options as length_options,
    live_model_options as live_model_options,
    options_of as options_of,
    overwrite_option as overwrite_option,
    setting as setting,
    setting_of as setting_of,
    settings_from as settings_from,
    trust_option as trust_option,
    worker_options as worker_options,
)
from .seals import digest as digest, parse as parse, seal as seal, uniform as uniform, unseal as unseal
from .terminal import (
    TERMINAL_COLUMNS as TERMINAL_COLUMNS,
    Commands as Commands,
    log as log,
    printable as printable,
    progress as progress,
    size_text as size_text,
    table as table,
)
