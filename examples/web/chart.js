// The loss curve: each step's loss, and a running mean.
import uPlot from "uplot";

const WINDOW = 12;
const FONT = "12px system-ui, sans-serif";

export class LossChart {
  /** The horizontal axis covers at least `leastSteps`. */
  constructor(element, leastSteps) {
    const colour = (name) => () => getComputedStyle(element).getPropertyValue(name);
    const axis = { stroke: colour("--muted"), font: FONT, ticks: { show: false } };
    const line = (name, width) => ({ stroke: colour(name), width, points: { show: false } });
    const size = () => ({ width: element.clientWidth, height: element.clientHeight });
    const options = {
      ...size(),
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: (_, least, most) => [0, Math.max(leastSteps, most)] },
        y: { range: (_, least, most) => [0, most ?? 1] },
      },
      axes: [
        { ...axis, size: 26, grid: { show: false } },
        { ...axis, size: 36, grid: { stroke: colour("--line"), width: 1 } },
      ],
      series: [{}, line("--faint-accent", 1), line("--accent", 2.5)],
    };
    this.plot = new uPlot(options, [[], [], []], element);
    new ResizeObserver(() => this.plot.setSize(size())).observe(element);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw());
  }

  show(losses) {
    const steps = losses.map((_, i) => i + 1);
    this.plot.setData([steps, losses, steps.map((step) => recentMean(losses, step))]);
  }
}

export function recentMean(losses, end = losses.length) {
  const recent = losses.slice(Math.max(0, end - WINDOW), end);
  return recent.reduce((sum, loss) => sum + loss) / recent.length;
}
