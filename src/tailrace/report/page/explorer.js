// The explorer of responses: its controls, and when it searches. Results never change under someone who is reading them.

const TYPING_MS = 250;
const UNFINISHED_MS = 1500; // between searches while the server is reading the logs, since each one slows that down

// The search whose results are on the page. `progress` is how far the run had come.
let shown = { key: null, query: {}, found: null, progress: null };
let searching = false;

const wantedKey = () => JSON.stringify([chosenRun(), queryOf(view())]);

function progressOf(run) {
  return JSON.stringify([run.step, run.curves["val/prompts"]?.step.at(-1), isGoing(run)]);
}

function showExplorer() {
  showControls();
  if (shown.key !== wantedKey()) refresh();
  else if (shown.found?.hits.length && shown.query.prompt == null) showReader(shown.query, shown.found, view().open);
}

// One search is under way at a time. If the view has changed by its end, its results are not shown.
async function refresh({ unasked = false } = {}) {
  if (searching) return;
  searching = true;
  const key = wantedKey(), place = chosenRun(), query = queryOf(view()), progress = progressOf(data.overview.runs[place]);
  byId("results").ariaBusy = !unasked;
  let found = null, failure = null;
  try {
    found = await search(place, query);
  } catch (error) {
    failure = error.message;
  }
  searching = false;
  if (key !== wantedKey()) return refresh();
  byId("results").ariaBusy = false;
  const sameList = key === shown.key && found && JSON.stringify(found.hits) === JSON.stringify(shown.found?.hits);
  if (unasked && !sameList && shown.found?.hits.length && (failure || isReading())) return offerNews(!failure);
  shown = { key, query, found, progress };
  if (!sameList || !found.hits.length) showResults(query, found, failure ? [failure] : whyNothing(place, query, found));
  showCount(place, query, found);
  offerNews(false);
  showExplorer();
  if (found && !found.complete) setTimeout(refresh, UNFINISHED_MS, { unasked: true });
}

const offerNews = (due) => byId("news").classList.toggle("due", due);

function isReading() {
  const results = byId("results"), selection = getSelection();
  const selecting = !selection.isCollapsed && results.contains(selection.anchorNode);
  const scrolled = [...results.querySelectorAll("#list, #columns, .column")].some((pane) => pane.scrollTop || pane.scrollLeft);
  const readingOn = byId("reader").scrollTop > 0 && !shown.query.find; // a search scrolls to its match by itself
  const pointing = results.matches(":hover") && shown.found.complete;
  return view().open != null || selecting || scrolled || readingOn || pointing;
}

// A live page calls this whenever it has heard from its server.
function checkForNews() {
  const advanced = shown.progress !== progressOf(data.overview.runs[chosenRun()]);
  const empty = !shown.found?.hits.length;
  if (!shown.found || shown.query.steps === "newest" || (advanced && empty)) refresh({ unasked: true });
  else if (advanced) offerNews(true);
}

function showControls() {
  const query = queryOf(view());
  const { sources = [], extras = [], rewarded = true, first_step, last_step } = shown.found?.contents ?? {};
  const menu = (id, choices, usual = "") => {
    const chosen = query[id] === usual ? "" : (query[id] ?? "");
    fillChoices(id, choices.some(([value]) => value === chosen) ? choices : [...choices, [chosen, chosen]], chosen);
  };
  const bothWays = (key, name) => [[`-${key}`, `${name}, highest first`], [key, `${name}, lowest first`]];
  menu("source", [["", "all"], ...sources.map((source) => [source, source])]);
  menu("only", [["", "all"], ["truncated", "cut off"], ...(rewarded ? [["unscored", "unscored"]] : [])]);
  const orders = [
    ["", "newest first"],
    ["step", "oldest first"],
    ...(rewarded ? bothWays("reward", "reward") : []),
    ["-tokens", "longest first"],
    ["tokens", "shortest first"],
    ...extras.flatMap((name) => bothWays(`extras.${name}`, name)),
  ];
  menu("sort", orders, "-step");
  byId("split").value = query.split === "val" ? "val" : "";
  byId("in").value = query.in === "prompts" ? "prompts" : "";
  byId("follow").checked = query.steps === "newest";
  byId("steps").placeholder = first_step == null ? "all" : `${first_step}-${last_step}`;
  // What the reader has typed since the address last changed must stay.
  for (const id of ["find", "steps"]) if (changed(id, query[id])) byId(id).value = query[id] ?? "";
}

const heldResponses = (place, query) => sum(excerptOf(place, query).groups.map((group) => group.responses.length));

function showCount(place, query, found) {
  const page = Number(query.page ?? 1), paged = found != null && query.prompt == null;
  byId("previous").disabled = !paged || page === 1;
  byId("next").disabled = !paged || page * data.limits.page >= found.total;
  byId("found").textContent = found ? countText(place, query, found) : "";
  byId("left-out").textContent = found ? leftOut(place, query, found).filter(Boolean).join(" ") : "";
}

function countText(place, query, { total, steps, hits, complete, contents }) {
  const before = (Number(query.page ?? 1) - 1) * data.limits.page;
  let text = count(total, "response");
  if (steps > 1) text += ` in ${count(steps, "step")}`;
  if (query.prompt != null && steps > data.limits.columns) text += `, of which ${data.limits.columns} steps are shown`;
  if (query.prompt == null && hits.length && total > hits.length) {
    text = `${whole(before + 1)}–${whole(before + hits.length)} of ${text}`;
  }
  if (!complete) return `${text} so far: still reading the logs`;
  return !live && heldResponses(place, query) < contents.responses ? `${text}, of those in this file` : text;
}

function leftOut(place, query, { contents, complete, steps }) {
  const run = data.overview.runs[place], ofValidation = query.split === "val";
  const held = live ? contents.responses : heldResponses(place, query);
  const which = ofValidation
    ? "the same prompts at steps all over the run"
    : "the best, worst, longest and shortest, and some from all over the run";
  return [
    !complete && `The logs are being read, the newest first: ${count(contents.responses, "response")} so far.`,
    held < contents.responses &&
      `This file holds ${whole(held)} of the ${count(contents.responses, "logged response")}: ${which}. ` +
        "The others were not searched: tailrace report --serve has them all.",
    complete && held === contents.responses && held > 0 &&
      `The logs have ${count(held, "response")} of ${count(contents.steps, "step")}, and all are here.`,
    complete && !ofValidation && contents.groups < run.ledger.trained &&
      `The run logged ${whole(contents.groups)} of the ${count(run.ledger.trained, "group")} that it trained on: ` +
        "train.log_groups is the limit for a step.",
    query.prompt != null && steps > data.limits.columns && "Give a range of steps to see those between.",
    contents.damaged_lines > 0 && `Left out as damaged: ${count(contents.damaged_lines, "line")} in samples/.`,
  ];
}

function whyNothing(place, query, { contents, complete, total }) {
  if (!complete) return ["Reading the logs…"];
  if (!contents.responses) return [`No responses have been logged${query.split === "val" ? " in validation" : ""}.`];
  if (total) return ["The list ends before this page. ", linkTo({ page: "" }, "Go to its start")];
  if (live || heldResponses(place, query) === contents.responses) return ["No logged response matches."];
  const message = "No response in this file matches, but it holds only some of the run's. ";
  const [first, last] = stepRange(query.steps, contents.last_step), distance = (step) => Math.max(first - step, step - last);
  const [nearest] = excerptOf(place, query).groups.map((group) => group.step).sort((a, b) => distance(a) - distance(b));
  if (nearest == null || distance(nearest) <= 0) return [message];
  return [message, linkTo({ steps: nearest }, `Step ${whole(nearest)} is the nearest that it has.`)];
}

function moveSelection(event) {
  const selected = byId("list").querySelector("[aria-selected=true]");
  const next = { ArrowDown: selected?.nextSibling, ArrowUp: selected?.previousSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.click();
}

function startExplorer() {
  bindMenus("in", "source", "only", "sort");
  let typing;
  byId("find").addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => go({ find: byId("find").value }, { replace: view().find != null }), TYPING_MS);
  });
  // Rows and steps of training are not those of validation.
  byId("split").addEventListener("change", () => {
    go({ split: byId("split").value, prompt: "", source: "", steps: byId("follow").checked ? "newest" : "" });
  });
  byId("steps").addEventListener("change", () => {
    go({ steps: byId("steps").value.replace(/–|to|\.\./, "-").replace(/[\s,]/g, "") });
  });
  byId("follow").addEventListener("change", () => {
    const present = shown.found?.hits[0]?.step ?? "";
    go({ steps: byId("follow").checked ? "newest" : present });
  });
  byId("reset").addEventListener("click", () => go(NO_QUERY));
  byId("news").addEventListener("click", () => {
    if (view().steps === "newest") go({ open: "", page: "" }, { replace: true });
    refresh();
  });
  const turn = (pages) => () => {
    const page = Number(view().page ?? 1) + pages;
    go({ page: page > 1 ? page : "" });
  };
  byId("previous").addEventListener("click", turn(-1));
  byId("next").addEventListener("click", turn(1));
  byId("list").addEventListener("keydown", moveSelection);
}
