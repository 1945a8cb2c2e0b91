"""Running a chat template as `transformers` does, while noting which text each message gave."""

import datetime
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from meshloom.errors import InputError
from meshloom.readers.conversations import Conversation, Message
from meshloom.tokenization.tokenizer import Tokenizer

OTHER_TEMPLATE = "choose another template, as with --set task.chat_template=chatml"
_RECORDER = "span recorder"  # With a space, so that no template can name it.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Span(NamedTuple):
    """Of characters."""

    start: int
    stop: int


class Rendering(NamedTuple):
    text: str
    passes: Mapping[int, Sequence[Span]]
    """For a message's index, what each loop over the messages wrote in its pass for that one."""
    generated: Sequence[Span]
    """The blocks between `{% generation %}` and `{% endgeneration %}`."""


class Renderer:
    """One template, with the variables that are the same for every conversation."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, *, date: datetime.date, variables: Mapping[str, Any]
    ) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self.literals = _literals(tree)
            self._template = _ENVIRONMENT.from_string(_LoopRecording().visit(tree))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(
                f"The chat template is not valid Jinja{line}: {str(error).rstrip('.')}. "
                f"Correct it, or {OTHER_TEMPLATE}."
            ) from None
        self._variables = {
            **{f"{role}_token": token for role, token in tokenizer.specials.items()},
            "strftime_now": lambda format: date.strftime(format),
            "documents": None,
            **variables,
        }

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> Rendering:
        messages = list(map(_for_template, conversation.messages))
        recorder = _Recorder(messages)
        variables = self._variables | {
            "messages": messages,
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
            _RECORDER: recorder,
        }
        pieces = []
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                recorder.position += len(piece)
        except Exception as error:  # It is someone else's code, which may raise anything.
            verb = "refuses" if isinstance(error, _Refusal) else "fails on"
            raise InputError(
                f"the chat template {verb} this conversation: {str(error).rstrip('.')}. "
                f"Change the conversation, or {OTHER_TEMPLATE}."
            ) from None
        return Rendering("".join(pieces), recorder.passes, recorder.generated)


def _for_template(message: Message) -> Message:
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _literals(tree: nodes.Template) -> list[str]:
    data = [node.data for node in tree.find_all(nodes.TemplateData)]
    return data + [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]


class _Recorder:
    """Jinja yields text as it goes, so the length so far says where the template is.

    Within a macro it holds text back, and spans come out empty.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self.position = 0
        self.passes = defaultdict[int, list[Span]](list)
        self.generated: list[Span] = []
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._loops: list[tuple[int | None, int]] = []

    def enter_loop(self, _: None) -> None:
        self._loops.append((None, self.position))

    def start_pass(self, item: Any) -> None:
        """This also ends the pass before, whose own end a `continue` may have skipped."""
        self.leave_loop(None)
        self._loops.append((self._indices.get(id(item)), self.position))

    def leave_loop(self, _: None) -> None:
        index, start = self._loops.pop()
        if index is not None:
            self.passes[index].append(Span(start, self.position))

    def enter_generation(self, _: None) -> None:
        self.generated.append(Span(self.position, self.position))

    def leave_generation(self, _: None) -> None:
        self.generated[-1] = Span(self.generated[-1].start, self.position)


@jinja2.pass_context
def _record(context: Context, item: Any, event: str) -> None:
    getattr(context[_RECORDER], event)(item)


def _event(name: str, item: nodes.Expr | None = None) -> nodes.Stmt:
    """A statement that writes nothing. It calls a filter, as those cost less than the sandbox's calls."""
    call = nodes.Filter(item or nodes.Const(None), _RECORDER, [nodes.Const(name)], [], None, None)
    return nodes.ExprStmt(call).set_lineno(1)  # type: ignore[return-value]


class _LoopRecording(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name) or loop.recursive:
            return [loop]
        loop.body.insert(0, _event("start_pass", nodes.Name(loop.target.name, "load")))
        return [_event("enter_loop"), loop, _event("leave_loop")]


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_event("enter_generation"), *body, _event("leave_generation")], lineno=line)


class _Refusal(jinja2.TemplateError):
    pass


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _PublicNamespace(Namespace):
    """With attributes such as `__html__`, a template could have Python call what the sandbox would not."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


class _DictMaker:
    """The class `dict` itself would hand out the methods that change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters.update({"tojson": _to_json, _RECORDER: _record})
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, namespace=_namespace, dict=_DictMaker())
