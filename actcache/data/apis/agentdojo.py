"""AgentDojo's runs: one file for each, named by its suite, task and attack."""

from actcache.data.apis.api import Api, Fields, without

_NAME_KEYS = ("pipeline_name", "suite_name", "user_task_id", "attack_type", "injection_task_id")


def _row(run: Fields) -> Fields:
    if not run.keys() >= {"suite_name", "user_task_id", "messages"}:
        return run
    name = "/".join(str(run[key]) for key in _NAME_KEYS if run.get(key))
    # The runs of one task, attacked or not, share most of their text.
    return {"id": name, "group": f"{run['suite_name']}/{run['user_task_id']}"} | run


def _message(message: Fields) -> Fields:
    call = message.get("tool_call")
    if message.get("role") != "tool" or not isinstance(call, dict):
        return message
    content = message.get("error") or message.get("content")  # the model is shown the error, if there is one
    return without(message, "tool_call", "error") | {"name": call.get("function"), "content": content}


API = Api(
    row=_row,
    messages=lambda messages: [_message(message) for message in messages],
    log_files=("user_task_*/*/*.json", "injection_task_*/*/*.json"),
)
