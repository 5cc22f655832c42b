"""A whole run of smolagents with its own executor for E2B. It needs the environment that has the frameworks."""

import os

from smolagents import ChatMessage, CodeAgent, Model

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
STEPS = ["numbers = list(range(2000))\nprint('made')\n'ready'", "final_answer({'numbers': numbers, 'é': (1, 2)})"]


class Scripted(Model):
    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>\n{STEPS.pop(0)}\n</code>")


with CodeAgent(tools=[], model=Scripted(), executor_type="e2b", verbosity_level=-1) as agent:
    assert agent.run("go") == {"numbers": list(range(2000)), "é": (1, 2)}
    assert agent.memory.steps[1].observations.split()[2::6] == ["made", "ready"], agent.memory.steps[1].observations
