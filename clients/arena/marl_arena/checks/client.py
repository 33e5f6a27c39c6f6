"""`marl check --agent`: taking a client through the rules."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from marl.errors import ArenaError, InputError
from marl_arena.checks.candidate import Candidate
from marl_arena.checks.examiner import Examiner
from marl_arena.checks.findings import Finding, skipped
from marl_arena.checks.rules import RULES, Rule
from marl_arena.notation import AgentName

_ONE_ENV = "marl check ENV --agent AGENT"


def check_client(agent: AgentName, timeout: float) -> Iterator[Finding]:
    """One process plays all the rules' matches. After a failure, a new one plays the rest."""
    if agent.kind == "learner":
        raise InputError(f"{agent.text} has no weights. Train it, and check the run: `{_ONE_ENV}`")
    if agent.kind == "run":
        raise InputError(f"{agent.text} plays only its own env's spaces. Name that: `{_ONE_ENV}`")
    causes: dict[str | None, str] = {}  # For each rule that has not passed, the one that failed.
    exam = None
    with ExitStack() as stack:
        for rule in RULES:
            if cause := causes.get(rule.needs):
                causes[rule.name] = cause
                yield skipped(rule.name, cause)
                continue
            exam = exam or Examiner(stack.enter_context(closing(Candidate(agent, timeout))))
            yield (finding := _judge(rule, exam))
            if finding.status == "fail":
                causes[rule.name] = rule.name
            if finding.status == "fail" or "matches" in causes:
                exam = None
                stack.close()
    if causes and agent.kind == "code":
        yield Finding("scope", "note", f"a bot that is written for one env needs `{_ONE_ENV}`")


def _judge(rule: Rule, exam: Examiner) -> Finding:
    try:
        rule.script(exam)
    except ArenaError as error:
        return Finding(rule.name, "fail", str(error), exam.candidate.last_words())
    return Finding(rule.name, "pass", rule.promise)
