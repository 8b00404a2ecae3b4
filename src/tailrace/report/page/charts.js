// Curves. A chart is drawn when it comes into view, one at a time, so that a long run's page opens at once.

const DASHES = [["solid", "solid"], ["dot", "dotted"], ["dash", "dashed"]]; // as Plotly and CSS name each
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const MARGIN = { l: 46, r: 12, t: 6, b: 26 };
const DOUBLE_CLICK_MS = 300;
// `opens` is the explorer's view for a click on the chart.
// A run is left out if it has the curve `unless`, or lacks the curve `needs`: a scorer's own accuracy is not that of pairs.
const PANELS = [
  { title: "Reward", keys: ["reward/mean"], opens: { sort: "-reward" } },
  { title: "Validation", keys: ["val/score"] },
  { title: "Parts of the reward", keys: [], parts: true },
  { title: "Loss", keys: ["loss", "val/loss"], unless: "staleness/max" }, // a policy loss says nothing of progress
  { title: "Pairs ranked rightly", keys: ["dpo/accuracy", "val/accuracy"], share: true, needs: "dpo/accuracy" },
  { title: "Implicit rewards", keys: ["dpo/chosen", "dpo/rejected"] },
  { title: "Response length, in tokens", keys: ["response_length/mean"], opens: { sort: "-tokens" } },
  { title: "Responses cut off", keys: ["response_length/truncated"], share: true, opens: { sort: "-tokens" } },
  { title: "Calls in an episode", keys: ["agent/calls", "agent/forks"] },
  { title: "Entropy", keys: ["entropy"] },
  { title: "KL", keys: ["kl", "distill/kl", "val/kl"] },
  { title: "Gradient norm", keys: ["grad_norm"], unless: "staleness/max" },
  { title: "Tokens clipped", keys: ["clip_fraction"], share: true },
  { title: "Log-probability gap", keys: ["logprob_gap"] },
  { title: "Staleness, in versions", keys: ["staleness/mean", "staleness/max"] },
  { title: "Queue depth, in groups", keys: ["queue/unfinished", "queue/ready"] },
  { title: "Idle", keys: ["idle/trainer", "idle/rollout"], share: true },
  { title: "Tokens a second", keys: ["tokens_per_s", "rollout/tokens_per_s"] },
];
const suits = ({ needs, unless }, run) => (!needs || run.curves[needs]) && !(unless && run.curves[unless]);
const PART = /^reward\/(?!(?:mean|std|errors|timeouts|score)$)([^/]+)$/;

const plotlyLoaded = new Promise((resolve) => addEventListener("load", resolve));
const waiting = new Map();
const sight = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    sight.unobserve(target);
    plotlyLoaded.then(() => setTimeout(drawNow, 0, target));
  }
});

function drawNow(element) {
  if (!waiting.has(element)) return;
  const isNew = !element.data;
  Plotly.react(element, ...waiting.get(element), CONFIG);
  waiting.delete(element);
  if (isNew && element.matches(".chart")) openStepOnClick(element);
}

// `meaning` names what the axes are of. The reader's zoom lasts for as long as it stays the same.
function draw(element, traces, layout, meaning) {
  const font = { family: "system-ui, sans-serif", size: 11, color: "#5b6675" };
  waiting.set(element, [traces, { font, uirevision: meaning, paper_bgcolor: "rgba(0,0,0,0)", ...layout }]);
  sight.observe(element);
}

// A double click undoes the zoom, so a click waits to see whether it is the first of two.
function openStepOnClick(chart) {
  let timer;
  chart.on("plotly_doubleclick", () => clearTimeout(timer));
  chart.on("plotly_click", ({ points, event }) => {
    const [low, high] = chart.layout.yaxis.range, box = chart.getBoundingClientRect();
    const clicked = high - ((high - low) * (event.clientY - box.top - MARGIN.t)) / (box.height - MARGIN.t - MARGIN.b);
    const point = points.reduce((a, b) => (Math.abs(b.y - clicked) < Math.abs(a.y - clicked) ? b : a));
    const { place, opens } = point.data.meta;
    clearTimeout(timer);
    timer = setTimeout(() => {
      go(exploring({ ...opens, steps: point.customdata }, place));
      byId("responses").scrollIntoView();
    }, DOUBLE_CLICK_MS);
  });
}

let updates = 0;

function showCurves(runs) {
  updates++;
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort(), { metric = "" } = view();
  fillChoices("metric", [["", "another metric…"], ...metrics.map((key) => [key, key])], metric);
  byId("axis").value = view().axis === "time_s" ? "time_s" : "";
  [{ title: metric, keys: [metric] }, ...PANELS].forEach((panel, place) => {
    const card = byId("panels").children[place] ?? byId("panels").appendChild(panelCard());
    const [title, legend, chart] = card.children;
    const suited = runs.filter((run) => suits(panel, run));
    const wanted = panel.parts ? metrics.filter((key) => PART.test(key)) : panel.keys;
    const present = wanted.filter((key) => suited.some((run) => Object.hasOwn(run.curves, key)));
    const keys = present.slice(0, runs.length > 1 ? DASHES.length : COLOURS.length);
    card.hidden = !keys.length;
    title.textContent = keys.length < present.length ? `${panel.title}: ${keys.length} of ${present.length}` : panel.title;
    if (!keys.length) return;
    // A chart that a live run adds goes last, so that the others stay in their places. The reader's own choice is first.
    if (place > 0) card.style.order ||= updates;
    fill(legend, legendOf(keys, runs, suited, wanted.length > 1 || panel.parts));
    showPanel(chart, panel, keys, runs);
  });
}

function panelCard() {
  return make("div", { className: "card" }, make("h3"), make("div", { className: "key" }), make("div", { className: "chart" }));
}

const hiddenRuns = () => new Set(view().hide?.split(",").map(Number));

// With several runs the colour tells the run and the dashes the metric. A click on a run hides it in every chart.
function legendOf(keys, runs, suited, namesKeys) {
  const several = runs.length > 1;
  const ofKey = (key, k) => make("span", { className: "line" }, several ? swatch("inherit", DASHES[k][1]) : swatch(COLOURS[k]), key);
  const ofRun = (run) => {
    const place = runs.indexOf(run);
    const toggle = () => {
      const hidden = hiddenRuns();
      if (!hidden.delete(place)) hidden.add(place);
      go({ hide: [...hidden].join() });
    };
    const properties = { className: "line", ariaPressed: !hiddenRuns().has(place), onclick: toggle };
    return make("button", properties, swatch(COLOURS[place]), run.name);
  };
  const drawn = suited.filter((run) => keys.some((key) => Object.hasOwn(run.curves, key)));
  return [...(several ? drawn.map(ofRun) : []), ...(namesKeys ? keys.map(ofKey) : [])];
}

function viewOfCurve(panel, key) {
  if (key.startsWith("val/")) return { split: "val" };
  return PART.test(key) ? { sort: `-extras.${key.match(PART)[1]}` } : (panel.opens ?? {});
}

function showPanel(element, panel, keys, runs) {
  const axis = byId("axis").value || "step", several = runs.length > 1;
  const traces = runs.flatMap((run, place) =>
    keys.flatMap((key, k) => {
      if (!Object.hasOwn(run.curves, key) || !suits(panel, run) || hiddenRuns().has(place)) return [];
      const curve = run.curves[key];
      return {
        x: curve[axis],
        y: curve.value,
        customdata: curve.step,
        meta: { place, opens: viewOfCurve(panel, key) },
        name: label(several ? `${run.name}: ${key}` : key),
        mode: curve.value.length < 25 ? "lines+markers" : "lines",
        marker: { size: 4 },
        line: { width: curve.value.length > 300 ? 1 : 1.6, color: COLOURS[several ? place : k], dash: DASHES[several ? k : 0][0] },
      };
    }),
  );
  const layout = {
    margin: MARGIN,
    showlegend: false,
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: -1, bgcolor: "#fff" },
    xaxis: {
      zeroline: false,
      rangemode: "nonnegative",
      autorangeoptions: { include: [0, ...runs.map((run) => run[axis])] }, // so that all charts span the same steps
      ticksuffix: axis === "step" ? "" : " s",
      hoverformat: ",.0f",
    },
    yaxis: { zeroline: false, rangemode: "tozero", tickformat: panel.share ? ".3~%" : "" },
  };
  draw(element, traces, layout, `${axis} ${panel.title}`);
}
