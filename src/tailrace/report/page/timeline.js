// A lane for each worker. All the spans of a state are one filled shape, which draws far faster than as many bars.

const STATES = {
  generating: "#0072b2",
  scoring: "#cc79a7",
  training: "#009e73",
  syncing: "#e69f00",
  saving: "#6f4e9c",
  idle: "#e3e7ed",
  starting: "#aab3c0",
  dead: "#c4262e",
};

const LEAST_LANE = 12, USUAL_LANE = 26, AROUND_LANES = 110; // pixels

// The chart is as high for one run as for another. Workers that join later share that height, until it gets too tight.
function sizeTimeline(runs) {
  const chart = byId("timeline"), most = Math.max(5, ...runs.map((run) => run.lanes.length));
  if (chart.offsetHeight < AROUND_LANES + LEAST_LANE * most) {
    chart.style.height = `${AROUND_LANES + (most > 30 ? LEAST_LANE : USUAL_LANE) * most}px`;
  }
}

function showTimeline(run) {
  const { lanes } = run;
  const traces = Object.entries(STATES).flatMap(([state, fillcolor]) => {
    const x = [], y = [];
    lanes.forEach((lane, place) => {
      const top = place - 0.35, bottom = place + 0.35;
      for (const [, start, end] of lane.spans.filter(([own]) => own === state)) {
        x.push(start, end, end, start, null), y.push(top, top, bottom, bottom, null);
      }
    });
    const look = { mode: "none", fill: "toself", fillcolor, line: { simplify: false }, hoverinfo: "skip" };
    return x.length ? { name: state, x, y, ...look } : [];
  });
  const share = ([state, part]) => `${state} ${Math.round(100 * part)}%`;
  traces.push({
    name: "shares",
    type: "bar",
    orientation: "h",
    x: lanes.map((lane) => lane.spans.reduce((last, [, , end]) => Math.max(last, end), 0)),
    hovertext: lanes.map((lane) => Object.entries(lane.shares).map(share).join(", ")),
    hoverinfo: "y+text",
    hoverlabel: { bgcolor: "#fff" },
    opacity: 0,
    showlegend: false,
  });
  const deaths = lanes.flatMap((lane, place) => lane.deaths.map(([time, cause]) => ({ time, cause, place })));
  traces.push({
    name: "death",
    x: deaths.map((death) => death.time),
    y: deaths.map((death) => death.place),
    text: deaths.map((death) => label(death.cause.slice(0, 120))),
    mode: "markers",
    hoverinfo: "x+text",
    marker: { symbol: "x", size: 13, color: STATES.dead, line: { color: "#fff", width: 1 } },
  });
  const layout = {
    height: byId("timeline").offsetHeight,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    margin: { l: 90, r: 16, t: 34, b: 30 },
    showlegend: true,
    xaxis: { zeroline: false, ticksuffix: " s" },
    yaxis: {
      range: [lanes.length - 0.5, -0.5],
      tickvals: lanes.map((_, place) => place),
      ticktext: lanes.map((lane) => label(lane.worker)),
      fixedrange: true,
      showgrid: false,
      zeroline: false,
    },
  };
  draw(byId("timeline"), traces, layout, run.name);
  byId("timeline-note").textContent = lanes.every((lane) => lane.exact)
    ? ""
    : "There are too many changes to draw, so each stretch of time is divided among the states by their shares of it.";
}

function showDeaths(runs) {
  const items = runs.flatMap((run, place) => {
    const deaths = run.lanes.flatMap(({ worker, deaths }) => deaths.map(([time, cause]) => ({ time, cause, worker })));
    return deaths.sort((a, b) => a.time - b.time).map(({ time, cause, worker }) => {
      const named = cause.includes(worker.split(" ")[0]) ? cause : `${worker}: ${cause}`;
      return make("li", {}, ...(runs.length > 1 ? [nameOf(run, place), " "] : []), `${named}, at ${duration(time)}`);
    });
  });
  fillNotices("deaths", items);
}
