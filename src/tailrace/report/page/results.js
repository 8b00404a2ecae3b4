// What a search found: a list with a reader beside it, or one prompt's responses with a column for each step.

const idOf = (hit) => `${hit.step}.${hit.offset}.${hit.responses[0].place}`;
const stepName = (query, step) => `${query.split === "val" ? "Validation at step" : "Step"} ${whole(step)}`;

// Shows the list, the columns, or a message in place of both.
function showResults(query, found, message) {
  const hits = found?.hits ?? [], following = query.prompt != null;
  const look = found && lookOf(query, found);
  byId("nothing").hidden = hits.length > 0;
  byId("nothing").replaceChildren(...(hits.length ? [] : message));
  byId("followed").hidden = !(following && hits.length);
  for (const id of ["list-head", "list", "reader", "followed-prompt", "columns"]) byId(id).replaceChildren();
  if (hits.length) (following ? showColumns : showList)(query, found, look);
}

function showList(query, found, look) {
  const sort = query.sort ?? "-step", sorted = sort.replace(/^-/, "");
  const key = sorted.startsWith("extras.") ? sorted : "reward";
  const title = (name, text) => {
    const arrow = name !== sorted ? "" : sort === name ? "↑" : "↓";
    return linkTo({ sort: sort === `-${name}` ? name : `-${name}` }, arrow + text, arrow ? "line sorted" : "line");
  };
  const scores = look.rewarded ? title(key, key === "reward" ? "Reward" : key.slice("extras.".length)) : make("span");
  const texts = make("span", { className: "line" }, "Prompt and response");
  byId("list-head").append(title("step", "Step"), scores, title("tokens", "Tokens"), texts);
  const print = key === "reward" ? look.reward : figuresFor(found.hits.map((hit) => sortValue(hit, key)));
  byId("list").append(...found.hits.map((hit) => hitView(hit, hit.responses[0].given ?? print(sortValue(hit, key)), look)));
  byId("list").scrollTop = 0;
}

function hitView(hit, score, look) {
  const [response] = hit.responses, flag = (text) => make("small", { className: "bad" }, text);
  const image = hit.images.length > 0 && imageView(hit.images[0], 0, look.thumbnails);
  // An agent's episode begins with what the agent wrote, which is the same in all of them.
  const ownWords = !look.inResponse && spoken(response.conversation.filter((message) => message.tokens));
  return make(
    "div",
    { className: "hit", role: "option", id: `hit-${idOf(hit)}`, onclick: () => go({ open: idOf(hit) }, { replace: true }) },
    make("div", { className: "quiet" }, whole(hit.step)),
    make("div", {}, make("b", { title: response.reward ?? "" }, score), look.rewarded && response.unscored && flag("no score")),
    make("div", {}, whole(response.tokens), response.truncated && flag("cut off")),
    make(
      "div",
      {},
      make("small", { className: "line quiet" }, image, ...snippet(hit.prompt || " ", look.inPrompt)),
      make("div", { className: "line snippet" }, ...snippet(ownWords || textOf(response), look.inResponse)),
    ),
  );
}

// Shows the response that the address names, or else the first.
function showReader(query, found, open) {
  const hit = found.hits.find((each) => idOf(each) === open) ?? found.hits[0];
  const list = byId("list"), reader = byId("reader"), chosen = byId(`hit-${idOf(hit)}`);
  if (chosen.ariaSelected === "true") return;
  for (const row of list.children) row.ariaSelected = row === chosen;
  list.setAttribute("aria-activedescendant", chosen.id);
  const look = lookOf(query, found), samePrompt = { split: query.split, prompt: hit.row };
  const actions = [
    make("b", {}, stepName(query, hit.step)),
    linkTo(exploring(samePrompt), "Follow this prompt"),
    hit.rewards.length > 1 && linkTo(exploring({ ...samePrompt, steps: hit.step }), `Its group of ${hit.rewards.length}`),
    hit.rewards.length > 1 && look.rewarded && hit.rewards.map(look.reward).join(" · "),
  ];
  reader.replaceChildren(entry("actions", actions), ...promptView(hit, look), responseView(hit.responses[0], look));
  reader.scrollTop = 0;
  bringIntoView(list, chosen);
  bringIntoView(reader, reader.querySelector("mark"), reader.clientHeight / 3);
}

// Scrolls the pane alone. `scrollIntoView` would move the whole page too.
function bringIntoView(pane, element, margin = 0) {
  if (!element) return;
  const outer = pane.getBoundingClientRect(), inner = element.getBoundingClientRect();
  if (inner.top < outer.top) pane.scrollTop -= outer.top - inner.top + margin;
  else if (inner.bottom > outer.bottom) pane.scrollTop += inner.bottom - outer.bottom + margin;
}

function showColumns(query, found, look) {
  const steps = [...new Set(found.hits.map((hit) => hit.step))].sort((a, b) => a - b);
  const byStep = steps.map((step) => found.hits.filter((hit) => hit.step === step)), [[first]] = byStep;
  const actions = [
    linkTo({ prompt: "" }, "All prompts"),
    query.steps != null && linkTo({ steps: "" }, "Follow this prompt through the run"),
  ];
  byId("followed-prompt").append(entry("actions", actions), ...promptView(first, look));
  for (const hits of byStep) {
    const column = columnView(make("b", {}, `Step ${whole(hits[0].step)}`), hits, look);
    // A resumed run may have other validation data, in which this row is another prompt.
    if (hits[0].prompt !== first.prompt) column.firstChild.after(...promptView(hits[0], look));
    byId("columns").append(column);
  }
}
