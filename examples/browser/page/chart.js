// A line chart that grows as points arrive, with each series' latest value beside its title.
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";

/** Beyond this, each two points become the higher, so that a long run does not fill the page's memory. */
const MOST_POINTS = 4000;

const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function halved(column) {
  const higher = (a, b) => (a === null || b > a ? b : a);
  return column.flatMap((value, at) => (at % 2 ? [higher(column[at - 1], value)] : []));
}

/** `series` maps each name to its `label`, `colour` and `showsPeak`. `formatX` and `format` write an x and a y. */
export function createChart(card, series, formatX, format) {
  const [area, legend] = [card.querySelector(".plot"), card.querySelector(".legend")];
  const names = Object.keys(series);
  const axis = (write, options) => ({
    stroke: colour("faint"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: colour("line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map(write),
    ...options,
  });
  const line = (name) => ({ stroke: colour(series[name].colour), width: 2, spanGaps: true, points: { size: 4 } });
  const options = {
    width: 0,
    height: 0,
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false }, y: { range: (_, low, high) => [Math.min(low, 0), Math.max(high * 1.08, 1e-9)] } },
    axes: [axis(formatX, { size: 28, space: 70 }), axis(format, { size: 62 })],
    series: [{}, ...names.map(line)],
  };
  let columns = [[], ...names.map(() => [])];
  const plot = new uPlot(options, columns, area);
  new ResizeObserver(() => plot.setSize({ width: area.clientWidth, height: area.clientHeight })).observe(area);

  const keys = names.map((name) => {
    const key = legend.appendChild(document.createElement("span"));
    key.style.setProperty("--key", `var(--${series[name].colour})`);
    return key;
  });
  let frame = 0;
  function redraw() {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      plot.setData(columns);
      card.classList.toggle("empty", columns[0].length === 0);
      names.forEach((name, index) => {
        const latest = columns[index + 1].findLast((value) => value !== null);
        const peak = series[name].showsPeak ? `, peak ${format(Math.max(...columns[index + 1]))}` : "";
        keys[index].textContent = latest === undefined ? "" : `${series[name].label} ${format(latest)}${peak}`;
      });
    });
  }
  return {
    clear() {
      columns = columns.map(() => []);
      redraw();
    },
    add(x, values) {
      if (columns[0].length >= MOST_POINTS) columns = columns.map(halved);
      [x, ...names.map((name) => values[name] ?? null)].forEach((value, index) => columns[index].push(value));
      redraw();
    },
  };
}
