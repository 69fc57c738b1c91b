"""Chat requests of a coding agent: a long history of tool calls and results, resent each turn.

The text is source code, so the JSON has many escapes and a few non-ASCII characters. All sessions
share the system prompt and the tools. Each turn appends one tool call and its result.
"""

import random
from collections.abc import Iterator

import orjson

TURNS_PER_SESSION = 20
BYTES_PER_MESSAGE = 2000
_CODE_TEMPLATES = (
    "def get_{0}(self, {1}: str) -> dict[str, int]:\n",
    '    """Return the {0} of `{1}`, or None if it is missing."""\n',
    '    {0} = re.compile(r"^\\s*{1}\\.(\\d+)$")\n',
    '    if {0}.get("{1}") is None:\n        raise KeyError(f"no {1} in {{{0}!r}}")\n',
    '\t{0} := map[string]int{{"{1}": 1}}\n',
    "    return [{0}.{1} for {0} in self._{0}_list]\n\n",
    "    self.{0}_count += len({1})\n",
    "    logger.info('{0} → %s', {1})\n",
)
_IDENTIFIERS = ("request", "engine", "route", "token", "prefix", "buffer", "tenant", "status")
_RESULT_SIZE_FACTORS = (0.2, 1.8, 0.6, 1.4, 1.0)
_TOOL_NAMES = ("read_file", "edit_file", "search_code", "run_command")


class AgentTurns:
    """Builds sessions whose requests have on average `message_count` messages."""

    def __init__(self, message_count: int) -> None:
        self._random = random.Random(message_count)
        system = {"role": "system", "content": self._generate_code(BYTES_PER_MESSAGE)}
        self._system_message = orjson.dumps(system)
        self._tools = orjson.dumps([_build_tool(name) for name in _TOOL_NAMES])
        call_count = (message_count - 2 + TURNS_PER_SESSION) // 2
        self._tool_calls = [self._encode_tool_call(index) for index in range(call_count)]

    def iter_session(self) -> Iterator[bytes]:
        """Yield the bodies of a new session. Its task is unique, so its first turn is uncached."""
        task = orjson.dumps({"role": "user", "content": f"Fix bug {random.getrandbits(64)}."})
        for turns_left in reversed(range(TURNS_PER_SESSION)):
            history = self._tool_calls[: len(self._tool_calls) - turns_left]
            messages = b",".join([self._system_message, task, *history])
            body = b'{"model":"demo","messages":[%b],"tools":%b,"max_tokens":16}'
            yield body % (messages, self._tools)

    def _encode_tool_call(self, index: int) -> bytes:
        """Return two comma-separated JSON messages: an assistant's tool call and its result."""
        call_id = f"call_{index}"
        arguments = {"path": f"src/module_{index}.py", "text": self._generate_code(300)}
        function = {
            "name": self._random.choice(_TOOL_NAMES),
            "arguments": orjson.dumps(arguments).decode(),
        }
        call = {
            "role": "assistant",
            "content": f"Next, I will check module_{index}.",
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        }
        encoded_call = orjson.dumps(call)
        # JSON escapes and the message's other fields add about 10%.
        result_size = (2 * BYTES_PER_MESSAGE - len(encoded_call)) * 0.9
        output = self._generate_code(int(result_size * _RESULT_SIZE_FACTORS[index % 5]))
        result = {"role": "tool", "tool_call_id": call_id, "content": output}
        return b"%b,%b" % (encoded_call, orjson.dumps(result))

    def _generate_code(self, length: int) -> str:
        templates = self._random.choices(_CODE_TEMPLATES, k=length // 20)
        lines = (template.format(*self._random.sample(_IDENTIFIERS, 2)) for template in templates)
        return "".join(lines)[:length]


def _build_tool(name: str) -> dict[str, object]:
    properties = {"path": {"type": "string"}, "text": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    description = f"Call {name} on `path`, which is relative to the repository root."
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
