// The runs, their diagnosis, the ledger and the settings.

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4e9c", "#8c6d31", "#222222", "#8a94a3"];

const swatch = (colour, dashes = "solid") =>
  make("span", { className: "swatch", style: `color: ${colour}; border-top-style: ${dashes}` });
const isGoing = (run) => live && ["starting", "running"].includes(run.state);

function nameOf(run, place) {
  return make("b", { title: run.name }, data.overview.runs.length > 1 && swatch(COLOURS[place]), run.name);
}

function fillTable(id, head, rows) {
  const cell = (content, column) => {
    const element = make("td", {}, ...[content].flat());
    if (typeof head[column] === "string") element.dataset.column = head[column];
    return element;
  };
  const titles = make("tr", {}, ...head.map((title) => make("th", {}, title)));
  fill(byId(id), [make("tbody", {}, titles, ...rows.map((cells) => make("tr", {}, ...cells.map(cell))))]);
}

// A list keeps the height that it has when the page opens, and news scrolls inside it.
function fillNotices(id, items) {
  const list = byId(id);
  fill(list, items);
  if (live && (changed(`width of ${id}`, innerWidth) || !list.offsetHeight)) {
    list.classList.toggle("growing", data.overview.runs.some(isGoing));
    list.style.height = "";
    list.style.height = `${Math.ceil(list.getBoundingClientRect().height)}px`;
  }
}

function showRuns(runs) {
  const score = ({ label, text, note }) => make("div", { title: note }, make("span", { className: "quiet" }, `${label} `), text);
  const scores = (all) => (all.length ? all.map(score) : "–");
  fillTable(
    "runs",
    ["Run", "State", "Steps", "Time", "Training", "Validation", "Deaths"],
    runs.map((run, place) => [
      nameOf(run, place),
      make("div", { className: run.state, title: run.status }, run.status),
      whole(run.step),
      duration(run.time_s),
      scores(run.training),
      scores(run.validation),
      whole(sum(run.lanes.map((lane) => lane.deaths.length))),
    ]),
  );
}

function showFindings(runs) {
  const items = runs.flatMap((run, place) =>
    run.findings.map((finding) => {
      const item = make("li", { className: finding.warning ? "warning" : "" }, make("span", {}, finding.text));
      item.dataset.kind = finding.kind;
      if (runs.length > 1) item.prepend(nameOf(run, place), " ");
      if (Object.keys(finding.view).length) item.append(" ", linkTo(exploring(finding.view, place), "Read these responses"));
      return item;
    }),
  );
  fillNotices("findings", items);
}

function showLedger(runs) {
  const totals = (run) => [sum(Object.values(run.ledger)), ...Object.values(run.ledger)].map(whole);
  const rows = runs.map((run, place) => [nameOf(run, place), ...totals(run)]);
  fillTable("outcomes", ["Run", "all", ...Object.keys(runs[0].ledger)], rows);
}

function showSettings(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const known = runs.filter((run) => Object.keys(run.settings).length);
  const differing = keys.filter((key) => key !== "run_dir" && new Set(known.map((run) => run.settings[key])).size > 1);
  const row = (key) => [key, ...runs.map((run) => run.settings[key] ?? "–")];
  fillTable("all-settings", ["Setting", ...runs.map(nameOf)], keys.map(row));
  fillTable("differences", ["Setting", ...runs.map(nameOf)], differing.map(row));
  byId("differences").hidden = !differing.length;
  byId("same-settings").hidden = differing.length > 0;
  if (known.length < runs.length) byId("same-settings").textContent = "Not every run's settings can be read.";
}
