// The validation prompts that one of two runs solves and the other does not.

function comparedRuns() {
  const first = placeOfRun(view().first, 0);
  return [first, placeOfRun(view().second, first ? 0 : 1)];
}

function showComparison(runs, { steps, shared, disputed }) {
  const pair = comparedRuns(), [first, second] = pair, names = runs.map((run) => [run.name, run.name]);
  fillChoices("first", names, runs[first].name);
  fillChoices("second", names, runs[second].name);
  // A newer validation does not close a prompt that someone is reading.
  if (!changed("compared runs", pair) && byId("disputes").querySelector("details[open]")) return;
  if (!changed("comparison", pair, steps, shared, disputed)) return;
  byId("comparison-note").textContent = comparisonNote(runs, pair, steps, shared);
  byId("disputes").hidden = !shared[first][second] && !runs.some(isGoing);
  [pair, [second, first]].forEach(([own, other], side) => {
    const [title, list] = byId("disputes").children[side].children;
    const prompts = disputed.filter(({ solved, rows }) => solved[own] && !solved[other] && rows[other] != null);
    title.replaceChildren("Only ", nameOf(runs[own], own), ` solves ${count(prompts.length, "prompt")}`);
    list.replaceChildren(...prompts.map((prompt) => disputeView(prompt, [own, other], steps)));
  });
}

function comparisonNote(runs, [first, second], steps, shared) {
  const lacking = [first, second].find((place) => steps[place] == null);
  if (lacking != null) return `${runs[lacking].name} has no scored validation responses to compare.`;
  if (!shared[first][second]) return "These runs were validated on different prompts.";
  const at = (place) => `${runs[place].name} at step ${whole(steps[place])}`;
  const apart = shared[first][first] + shared[second][second] - 2 * shared[first][second];
  return [
    `The latest validations, ${at(first)} and ${at(second)}, share ${count(shared[first][second], "prompt")}.`,
    apart > 0 && `Left out: ${count(apart, "prompt")} that only one of them has.`,
    "A prompt is solved if a response has an acc, or else a score, of 1 or more.",
  ].filter(Boolean).join(" ");
}

function disputeView(prompt, places, steps) {
  const row = make("span", { className: "quiet" }, `row ${prompt.rows[places[0]]} `);
  const element = make("details", { className: "dispute" }, make("summary", {}, row, make("bdi", {}, prompt.prompt)));
  element.addEventListener("toggle", async () => {
    if (!element.open) return;
    const complain = (error) => [make("p", { className: "bad" }, error.message)];
    const content = await disputeContent(prompt, places, steps).catch(complain);
    element.replaceChildren(element.firstChild, ...content);
  });
  return element;
}

// The prompt, and each run's responses to it side by side.
async function disputeContent(prompt, places, steps) {
  const sides = await Promise.all(
    places.map(async (place) => {
      const followed = { split: "val", prompt: String(prompt.rows[place]) };
      const found = await search(place, { ...followed, steps: String(steps[place]) });
      return { place, followed, found, look: lookOf({}, found) };
    }),
  );
  if (sides.some(({ found }) => !found.hits.length)) {
    throw new Error(live ? "The logs are still being read." : "This file lacks them: tailrace report --serve has all responses.");
  }
  const columns = sides.map(({ place, followed, found, look }) => {
    const title = linkTo(exploring(followed, place), nameOf(data.overview.runs[place], place));
    return columnView(title, found.hits, look);
  });
  return [...promptView(sides[0].found.hits[0], sides[0].look), make("div", { className: "columns" }, ...columns)];
}
