// A prompt and a response in full. `look` is how a search's results are shown, as `lookOf` makes it.

function lookOf(query, found) {
  const inPrompts = query.in === "prompts";
  return {
    inPrompt: inPrompts ? (query.find ?? "") : "",
    inResponse: inPrompts ? "" : (query.find ?? ""),
    thumbnails: found.thumbnails,
    rewarded: found.contents.rewarded,
    reward: figuresFor(found.hits.flatMap((hit) => hit.rewards)),
  };
}

function spoken(messages) {
  return messages.flatMap((message) => [message.reasoning, message.text, ...message.calls]).filter(Boolean).join("\n");
}

// What a search looks through. `searched_text` in responses.py has the same rule.
function textOf(response) {
  return response.conversation.length ? spoken(response.conversation) : response.pieces.map(([, text]) => text).join("");
}

function imageView(name, place, thumbnails) {
  if (!Object.hasOwn(thumbnails, name)) {
    return make("span", { className: "image quiet", title: "Its file in samples/images/ is gone." }, "?");
  }
  return make("img", { className: "image", alt: `Image ${place + 1}`, src: `data:image/jpeg;base64,${thumbnails[name]}` });
}

const factsView = (facts) => make("div", { className: "facts" }, ...facts.filter(Boolean).map((fact) => make("span", {}, fact)));
const entry = (className, facts, ...content) => make("div", { className: `entry ${className}` }, factsView(facts), ...content);

function promptView(group, look) {
  const images = group.images.map((name, place) => imageView(name, place, look.thumbnails));
  const text = make("div", { className: "text" }, ...marked(group.prompt, look.inPrompt));
  const facts = [make("b", {}, "Prompt"), `${group.data_source} row ${group.row}`];
  const truth = make("div", { className: "text" }, group.ground_truth);
  return [
    entry("prompt", facts, make("div", { className: "pictured" }, ...images, text)),
    ...(group.ground_truth ? [entry("prompt", [make("b", {}, "Ground truth")], truth)] : []),
  ];
}

function scoreFacts(response, look) {
  if (response.given) return [make("b", {}, response.given)];
  if (!look.rewarded) return [make("b", {}, "Response")];
  if (!response.unscored) return [make("b", {}, `reward ${look.reward(response.reward)}`)];
  const why = make("b", { className: "bad" }, response.problem ? `no score: ${response.problem}` : "no score");
  return [why, response.reward != null && `counted as ${look.reward(response.reward)}`];
}

// Where several versions of the weights sampled one response, their parts are shaded in turn.
function responseView(response, look) {
  const named = [...response.versions, ...response.pieces].map(([version]) => version);
  const versions = [...new Set(named)].filter((version) => version != null);
  const shade = (version) => {
    if (version == null) return versions.length && response.pieces.length > 1 ? "unsampled" : "";
    return versions.length > 1 ? `version-${versions.indexOf(version) % 2}` : "";
  };
  const sampledBy = ([version, tokens]) => {
    const share = response.versions.length > 1 ? `${count(tokens, "token")} by ` : "";
    return make("span", { className: shade(version) }, `${share}version ${version}`);
  };
  const facts = [
    ...scoreFacts(response, look),
    ...Object.entries(response.extras).map(([name, value]) => `${name} ${figure(value)}`),
    count(response.tokens, "token"),
    response.truncated && make("span", { className: "bad" }, "cut off"),
    ...conversationFacts(response.conversation),
    ...response.versions.map(sampledBy),
  ];
  const text = textOf(response), ranges = matchesIn(text, look.inResponse);
  let end = 0;
  const pieces = response.pieces.map(([version, piece]) => {
    const start = end;
    end += piece.length;
    const title = version == null ? "not sampled" : `version ${version}`;
    return make("span", { className: shade(version), title }, ...markedPart(text, ranges, start, end));
  });
  const body = make("div", { className: "text" }, ...pieces, ...conversationView(response.conversation, look.inResponse));
  const notes = Object.entries(response.notes).map(([name, note]) => make("div", { className: "remark" }, `${name}: ${note}`));
  return entry("response", facts, body, ...notes);
}

// Some responses to one prompt under a title, to stand beside others.
function columnView(title, hits, look) {
  const rewards = hits.map((hit) => hit.responses[0].reward).filter((reward) => reward != null);
  const mean = rewards.length > 1 && make("span", { className: "quiet" }, ` · mean ${figure(sum(rewards) / rewards.length)}`);
  const responses = make("div", { className: "siblings" }, ...hits.map((hit) => responseView(hit.responses[0], look)));
  return make("div", { className: "column scroll" }, make("div", { className: "line" }, title, mean), responses);
}
