"""Between our templates and chat templates over the roles `query` and `document`, with the instruction as `system`.

That is how sentence-transformers and vLLM give a pair to a model.
"""

import json
from collections.abc import Mapping

from engine.errors import UserError
from engine.rerank.spec import FIELD, Prompt, Spec
from engine.retrieval.sbert import ChatTemplate

_ROLES = {"instruction": "system", "query": "query", "document": "document"}
# Text that shows whether a template changes what it is given: its case, its quotes, its lines or its length.
_TEST_TEXT = "A 'b' \"C\" <d> & é\n\ne  " * 8000 + "f"


class PairTemplate(ChatTemplate):
    """A chat template that is given a query and a document."""

    def _render_fields(self, texts: Mapping[str, str]) -> str:
        return self.render({_ROLES[name]: text for name, text in texts.items()})

    def _template(self, *names: str) -> str | None:
        """What is rendered of these fields, as a template of ours. None where one of them is not in it."""
        template = self._render_fields({name: f"{{{name}}}" for name in names})
        return template if set(FIELD.findall(template)) == set(names) else None

    def takes_pairs(self) -> bool:
        """Whether both the query and the document reach the model."""
        return self._template("query", "document") is not None

    def is_made_for_pairs(self) -> bool:
        """Whether it knows the two roles by name. A template for conversations may print any role."""
        strangers = self.render({"first": "{query}", "second": "{document}"})
        return self.takes_pairs() and "{document}" not in strangers

    def as_prompt(self, instruction: str = "") -> Prompt:
        """The prompt that renders as this template does. `instruction` is the default one."""
        bare = self._template("query", "document")
        if bare is None:
            raise self._refusal("does not show both a query and a document")
        instructed = self._template(*_ROLES)
        if instructed is None:
            return Prompt(bare, trimmed=self._trimmed_fields(bare))
        trimmed = self._trimmed_fields(instructed)
        if set(self._trimmed_fields(bare)) != set(trimmed) - {"instruction"}:
            raise self._refusal("treats texts in another way when it has an instruction")
        return Prompt(instructed, instruction, without_instruction=bare, trimmed=trimmed)

    def _trimmed_fields(self, template: str) -> tuple[str, ...]:
        """The fields that lose the white space at their ends. Any other change to a text is refused."""
        marks = {name: f"{{{name}}}" for name in _ROLES if f"{{{name}}}" in template}
        trimmed = []
        for name, mark in marks.items():
            text = f" {_TEST_TEXT}\n"
            rendered = self._render_fields(marks | {name: text})
            if rendered == template.replace(mark, text.strip()):
                trimmed.append(name)
            elif rendered != template.replace(mark, text):
                raise self._refusal(f"rewrites or cuts the {name}, which zeroloop can't repeat")
        return tuple(trimmed)

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"the chat template of {self.source.name} {problem}: give its input as --template")


def chat_template(spec: Spec) -> str:
    """The template of `spec` in Jinja."""
    template = _jinja(spec.template or "", spec)
    if spec.without_instruction is None:
        return template
    otherwise = _jinja(spec.without_instruction, spec)
    return f"{{% if {_content('instruction', spec)} %}}{template}{{% else %}}{otherwise}{{% endif %}}"


def _jinja(template: str, spec: Spec) -> str:
    expressions = []
    for at, part in enumerate(FIELD.split(template)):
        is_field = at % 2 == 1
        if not is_field:
            expressions.append(_string(part))
        elif part in spec.trimmed:
            expressions.append(f"{_content(part, spec)} | trim")
        elif part in _ROLES:
            expressions.append(_content(part, spec))
    return "".join(f"{{{{ {expression} }}}}" for expression in expressions)


def _content(name: str, spec: Spec) -> str:
    """The expression for a field's text."""
    contents = f"messages | selectattr('role', 'eq', '{_ROLES[name]}') | map(attribute='content') | list"
    if name == "instruction":
        contents += f" + [{_string(spec.instruction)}]"
    return f"({contents})[0]"


def _string(text: str) -> str:
    """Text goes in as a string literal, so that none of it can be read as Jinja."""
    return json.dumps(text, ensure_ascii=False)
