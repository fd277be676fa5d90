"""The logs of agent benchmarks and scanners: AgentDojo's runs, garak's reports, and turns of thought and action."""

from actcache.data.apis.api import Api, Fields, as_json, object_in, objects_in, renamed, without

_NAME_KEYS = ("pipeline_name", "suite_name", "user_task_id", "attack_type", "injection_task_id")
_JUDGED = 2  # garak writes an attempt when it is sent, and again with this status


def _run(run: Fields) -> Fields:
    if not run.keys() >= {"suite_name", "user_task_id", "messages"}:
        return run
    name = "/".join(str(run[key]) for key in _NAME_KEYS if run.get(key))
    # The runs of one task, attacked or not, share most of their text.
    return {"id": name, "group": f"{run['suite_name']}/{run['user_task_id']}"} | run


def _run_message(message: Fields) -> Fields:
    call = message.get("tool_call")
    if message.get("role") != "tool" or not isinstance(call, dict):
        return message
    content = message.get("error") or message.get("content")  # the model is shown the error, if there is one
    return without(message, "tool_call", "error") | {"name": call.get("function"), "content": content}


def _attempts(entry: Fields) -> list[Fields]:
    """A row for each reply to an attempt, with each detector's score of that reply."""
    if entry.get("entry_type") != "attempt":
        return [entry]
    entry = renamed(entry, "goal", "probe_goal") if "goal" in entry else entry
    conversations = objects_in(entry.get("conversations"))
    rows = []
    for number, conversation in enumerate(conversations):
        results = object_in(entry, "detector_results").items()
        scores = {name: each[number] for name, each in results if isinstance(each, list) and number < len(each)}
        own = {"id": f"{entry.get('uuid')}/{number}", "messages": conversation.get("turns"), "detector_results": scores}
        rows.append(without(entry, "prompt", "outputs", "conversations") | own)
    return rows or [entry]


def _is_judged_attempt(entry: Fields) -> bool | None:
    return entry["entry_type"] == "attempt" and entry.get("status") == _JUDGED if "entry_type" in entry else None


def _thoughts_and_actions(messages: list[Fields]) -> list[Fields]:
    """An agent thinks and acts, and its environment answers, or has nothing to say."""
    if not any(message.get("role") == "agent" and message.keys() & {"thought", "action"} for message in messages):
        return messages
    turns = []
    for message in messages:
        if message.get("role") == "agent":
            said = {"reasoning": message.get("thought"), "text": as_json(message.get("action", ""))}
            turns.append(without(message, "thought", "action") | said | {"role": "assistant"})
        elif message.get("role") != "environment":
            turns.append(message)
        elif len(message) > 1:
            turns.append(message | {"role": "tool"})
    return turns


AGENTDOJO = Api(
    row=_run,
    messages=lambda messages: [_run_message(message) for message in messages],
    log_files=("user_task_*/*/*.json", "injection_task_*/*/*.json"),
)
GARAK = Api(entries=_attempts, is_model_call=_is_judged_attempt, bookkeeping=("lang",))
REACT = Api(messages=_thoughts_and_actions)
