// Conditions on the list, such as "region is North".

import { navigate } from "./routing.js";
import { get } from "./api.js";
import { renderField, renderForm, h, renderAsync, renderChip } from "./dom.js";
import { capitalize, formatTerm } from "./formatting.js";

const OPERATOR_LABELS = { "=": "is", "!=": "is not", "<": "is under", ">": "is over" };

function formatCondition(condition) {
  const [, column, sign, value] = condition.match(/^(.+?)(!=|<(?!=)|>(?!=)|=)(.*)$/s) ?? [];
  return sign ? `${capitalize(formatTerm(column))} ${OPERATOR_LABELS[sign]} ${value}` : condition;
}

function renderFilterForm(columns, conditions) {
  const options = columns.map(({ column }) => h("option", { value: column }, capitalize(formatTerm(column))));
  const column = h("select", { name: "column", onchange: updateChoices }, options);
  const sign = h("select", { name: "sign" });
  const values = h("datalist", { id: "filter-values" });
  const value = h("input", { id: "filter-value", name: "value", list: values.id, required: true, autocomplete: "off" });

  function updateChoices() {
    const selectedColumn = columns[column.selectedIndex];
    const operators = Object.entries(OPERATOR_LABELS).slice(0, selectedColumn.numeric ? 4 : 2);
    sign.replaceChildren(...operators.map(([symbol, label]) => h("option", { value: symbol }, label)));
    values.replaceChildren(...selectedColumn.values.map((text) => h("option", { value: text })));
    Object.assign(value, { value: "", placeholder: `such as ${selectedColumn.values[0]}` });
  }

  updateChoices();
  const addCondition = (formData) =>
    navigate({ where: [...new Set([...conditions, formData.column + formData.sign + formData.value])] });
  const controls = [renderField("Filter by", column), renderField("Condition", sign), renderField("Value", value)];
  return renderForm(addCondition, { class: "row filter" }, controls, values, h("button", {}, "Add filter"));
}

// A chip for each id of the URL's `only` or `exclude` parameter.
function buildIdChips(parameter, label, ids) {
  const remove = (removedId) => () => navigate({ [parameter]: ids.filter((id) => id !== removedId) });
  return (ids ?? []).map((id) => renderChip(`${label} ${id}`, remove(id)));
}

export function renderFilters({ where: conditions, only, exclude }) {
  const removeCondition = (removedCondition) => () =>
    navigate({ where: conditions.filter((condition) => condition !== removedCondition) });
  const filterForm = renderAsync(async () => {
    const { filters: columns } = await get("v1/filters");
    return columns.length > 0 && renderFilterForm(columns, conditions);
  });
  const chips = [
    conditions.map((condition) => renderChip(formatCondition(condition), removeCondition(condition))),
    buildIdChips("only", "Only", only),
    buildIdChips("exclude", "Without", exclude),
  ];
  return [filterForm, h("ul", { class: "chips" }, chips)];
}
