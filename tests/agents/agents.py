"""Each agent's command line and tools, and a scripted model that takes an agent through a list of steps."""

import json
import re

from tests.agents.hits import get_messages
from tests.agents.server import Reply

TASK = "Tidy the project."
FINAL_ANSWER = "The project is tidy."
SUBTASK = "Count the whales."
SUBTASK_RESULT = "There are nine whales."
SUMMARY = "So far I have read the logs."

# Claude Code, Codex and opencode, in that order, ask for a summary with these words.
_SUMMARY_REQUEST = re.compile("TEXT ONLY|CHECKPOINT COMPACTION|<conversation>")


def call(name, /, **arguments):
    return Reply(calls=[(name, arguments)])


class ClaudeCode:
    name = "claude"
    arguments = ("--allowedTools=Read,Edit,NotebookEdit,Bash,Agent", "--print")
    image_placeholder = "[Unsupported Image]"

    def read(self, path):
        return call("Read", file_path=str(path))

    def edit(self, path, old_line, new_line):
        return call("Edit", file_path=str(path), old_string=old_line, new_string=new_line)

    def run_shell(self, command):
        return call("Bash", command=command)

    def delegate(self):
        return [call("Agent", description="Count", prompt=SUBTASK, model="sonnet", run_in_background=False)]

    def view_image(self, path):
        return self.read(path)


class Codex:
    name = "codex"
    arguments = ("exec", "--strict-config", "--skip-git-repo-check", "--sandbox=workspace-write")
    image_placeholder = "[Unsupported Image]"

    def read(self, path):
        return self.run_shell(f"cat {path.name}")

    def edit(self, path, old_line, new_line):
        """For a model outside its catalog, Codex has no tool for patches, but recognizes this command."""
        patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old_line}\n+{new_line}\n*** End Patch"
        return self.run_shell(f"apply_patch <<'EOF'\n{patch}\nEOF\n")

    def run_shell(self, command):
        return call("exec_command", cmd=command)

    def delegate(self):
        def wait(exchange):
            return call("multi_agent_v1::wait_agent", targets=re.findall(r'"agent_id":"(.*?)"', exchange.prompt))

        return [call("multi_agent_v1::spawn_agent", message=SUBTASK), wait]

    def view_image(self, path):
        return call("view_image", path=path.name)


class Opencode:
    name = "opencode"
    arguments = ("run",)
    image_placeholder = "does not support image input"  # opencode replaces the image itself.

    def read(self, path):
        return call("read", filePath=str(path))

    def edit(self, path, old_line, new_line):
        return call("edit", filePath=str(path), oldString=old_line, newString=new_line)

    def run_shell(self, command):
        return call("bash", command=command)

    def delegate(self):
        return [call("task", description="Count", prompt=SUBTASK, subagent_type="general")]

    def view_image(self, path):
        return self.read(path)


CLAUDE = ClaudeCode()
CODEX = Codex()
OPENCODE = Opencode()
AGENTS = [CLAUDE, CODEX, OPENCODE]


def run_agent(workspace, agent, *arguments, expected_status=0):
    """Starts an agent through `rorqual launch`, and returns what it prints."""
    return workspace.launch(agent.name, "--", *agent.arguments, *arguments, expected_status=expected_status)


class ScriptedModel:
    """Answers the main conversation with `steps`, and gives the final answer once they run out or it has summarized.

    A step is a `Reply`, or a function that returns one for an `Exchange`.
    """

    def __init__(self, steps=()):
        self._steps = iter(steps)
        self.turns = []  # The exchanges of the main conversation.
        self.summary_requests = []

    def __call__(self, exchange):
        if _SUMMARY_REQUEST.search(json.dumps(get_messages(exchange.body)[-1])):
            self.summary_requests.append(exchange)
            return Reply(f"<summary>{SUMMARY}</summary>")  # Claude Code asks again if the tags are missing.
        if not exchange.body.get("tools"):
            return Reply("A title")
        if SUBTASK in exchange.prompt and TASK not in exchange.prompt:
            return Reply(SUBTASK_RESULT)

        self.turns.append(exchange)
        step = None if self.summary_requests else next(self._steps, None)
        if step is None:
            return Reply(FINAL_ANSWER)
        return step(exchange) if callable(step) else step
