// An agent's episode: its messages in the order of the calls, with a rule wherever one does not follow the one above.

const FORKS = {
  tools: "with other tools",
  system: "with another system prompt",
  edited: "with a turn that the agent changed",
  history: "with a rewritten history",
  repeated: "asking the same again",
};
const LONG_MESSAGE = 600; // characters, from which a message that the agent wrote is folded

function conversationFacts(conversation) {
  const calls = conversation.filter((message) => message.tokens).length;
  const forks = conversation.filter((message) => message.fork).length;
  return calls ? [`${count(calls, "call")}, ${count(forks, "fork")}`] : [];
}

function conversationView(conversation, wanted) {
  return conversation.flatMap((message, place) => {
    const element = messageView(message, place, wanted);
    if (!place || (message.parent === place - 1 && !message.fork)) return [element];
    const from = message.parent == null ? "from the start" : `after message ${message.parent + 1}`;
    const rule = message.fork ? `A new branch ${from}, ${FORKS[message.fork]}` : `Going on ${from}`;
    return [make("div", { className: "branch" }, rule), element];
  });
}

function messageView(message, place, wanted) {
  const sampled = message.tokens ? ` · ${count(message.tokens, "token")} at temperature ${figure(message.temperature)}` : "";
  const head = make("div", { className: "quiet speaker" }, `${place + 1}. ${message.role}${sampled}`);
  if (message.truncated) head.append(make("span", { className: "bad" }, " · cut off"));
  const text = make("div", {}, ...marked(message.text, wanted));
  const folded = !message.tokens && message.text.length > LONG_MESSAGE && !text.querySelector("mark");
  return make(
    "div",
    { className: message.tokens ? "message sampled" : "message" },
    head,
    message.reasoning !== "" && make("div", { className: "unsampled" }, ...marked(message.reasoning, wanted)),
    folded ? make("details", {}, make("summary", {}, ...snippet(message.text, "")), text) : text,
    ...message.calls.map((call) => make("div", { className: "call" }, ...marked(call, wanted))),
  );
}
