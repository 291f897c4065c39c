import { get } from "../api.js";
import { h, update } from "../dom.js";
import { card, empty, heading, table } from "../widgets.js";

const PERIODS = [1, 7, 30, 90, 365];

export function usagePage(page) {
  let days = 30;
  const onchange = page.action((event) => (days = Number(event.target.value)));
  const option = (period) =>
    h("option", { value: period, selected: period === days }, period === 1 ? "Last day" : `Last ${period} days`);
  page.keepDoing(async () => {
    const { usage } = await get("usage", { from: new Date(Date.now() - days * 86_400_000).toISOString() });
    const max = usage[0]?.gpu_hours || 1;
    const columns = [
      { title: "User", cell: (row) => row.user_name, kind: "wraps" },
      { title: "Pool", cell: (row) => row.pool },
      {
        unseenTitle: "Bar",
        cell: (row) => h("progress", { value: row.gpu_hours, max, "aria-label": row.user_name }),
        kind: "bar",
      },
      { title: "GPU-hours", cell: (row) => row.gpu_hours.toFixed(2), kind: "right" },
    ];
    const advice = empty(
      "No GPU was used in this period",
      "Jobs that ask for GPUs are counted here.",
      "taod submit --gpus 1 -f -- nvidia-smi",
    );
    update(
      page.element,
      heading("Usage", null, h("select", { "aria-label": "Period", onchange }, PERIODS.map(option))),
      card(null, usage.length ? table(columns, usage, { key: (row) => `${row.user} ${row.pool}` }) : advice),
    );
  }, 10_000);
}
