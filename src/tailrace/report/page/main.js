// Draws the view that the address holds, and for a live page asks for news.

function show() {
  const { runs, comparison } = data.overview, { axis, metric, hide } = view(), place = chosenRun();
  fillChoices("run", runs.map((run) => [run.name, run.name]), runs[place].name);
  if (changed("tables", data.tag, innerWidth)) {
    showRuns(runs);
    showFindings(runs);
    showLedger(runs);
    showSettings(runs);
    showDeaths(runs);
    sizeTimeline(runs);
  }
  if (changed("curves", data.tag, axis, metric, hide)) showCurves(runs);
  if (changed("timeline", data.tag, place)) showTimeline(runs[place]);
  if (comparison) showComparison(runs, comparison);
  showExplorer();
}

// The server may share its cores with the run, so a long run is asked for less often.
// The wait has a limit, or one slow moment would freeze the page for a minute.
async function poll() {
  const began = performance.now();
  try {
    if (!document.hidden) {
      const { tag, overview } = await ask("overview", { known: data.tag });
      byId("trouble").textContent = "";
      if (overview) {
        Object.assign(data, { tag, overview });
        show();
      }
      checkForNews();
    }
  } catch (error) {
    byId("trouble").textContent = error.message;
  }
  setTimeout(poll, Math.min(10000, Math.max(2000, 20 * (performance.now() - began))));
}

for (const button of document.querySelectorAll("nav button")) {
  button.addEventListener("click", () => byId(button.value).scrollIntoView());
}
bindMenus("run", "axis", "metric", "first", "second");
startExplorer();
addEventListener("hashchange", show);
addEventListener("resize", show);
show();
if (Object.keys(queryOf(view())).length || view().open) byId("responses").scrollIntoView();
if (live) setTimeout(poll, 2000);
