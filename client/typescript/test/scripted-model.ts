// A stand-in for a model, which makes these tool calls in turn, and then answers with the last result that it was sent.
import { MockLanguageModelV4 } from "ai/test";

const usage = {
  inputTokens: { total: 1, noCache: 1, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 1, text: 1, reasoning: 0 },
};

export function scripted(...calls: [tool: string, input: object][]) {
  return new MockLanguageModelV4({
    async doGenerate({ prompt }) {
      const call = calls.shift();
      const unified = call ? "tool-calls" : "stop";
      return {
        content: [
          call
            ? { type: "tool-call", toolCallId: `${calls.length}`, toolName: call[0], input: JSON.stringify(call[1]) }
            : { type: "text", text: JSON.stringify(prompt.at(-1)?.content) },
        ],
        finishReason: { unified, raw: unified },
        usage,
        warnings: [],
      };
    },
  });
}
