#include "formats/report/markup.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

namespace shardwright {

Markup::Markup(const std::string& text)
    : html_(absl::StrReplaceAll(
          Printable(text), {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}})) {}

Markup Markup::Trusted(std::string_view html) {
  Markup markup;
  markup.html_ = html;
  return markup;
}

Markup Tag(std::string_view name, const Markup& content, const TagAttributes& attributes) {
  const std::string_view element = name.substr(0, name.find('.'));
  std::string html = absl::StrCat("<", element);
  const auto add = [&](const char* key, const Markup& value) {
    absl::StrAppend(&html, " ", key, "=\"", value.html(), "\"");
  };
  if (element != name) {
    add("class", absl::StrReplaceAll(name.substr(element.size() + 1), {{".", " "}}));
  }
  for (const auto& [key, value] : attributes) add(key, value);
  html += ">";
  if (element != "meta" && element != "input") {
    absl::StrAppend(&html, content.html(), "</", element, ">");
  }
  return Markup::Trusted(html);
}

Markup Table(const std::vector<std::string>& header, const std::vector<std::vector<Markup>>& rows,
             std::string_view alignment) {
  const auto line = [&](const std::string& cell, const auto& cells) {
    Markup markup;
    for (size_t i = 0; i < cells.size(); ++i) {
      markup +=
          Tag(i < alignment.size() && alignment[i] == 'r' ? cell + ".number" : cell, cells[i]);
    }
    return Tag("tr", markup);
  };
  Markup body;
  for (const std::vector<Markup>& row : rows) body += line("td", row);
  return Tag("div.wide", Tag("table", Tag("thead", line("th", header)) + Tag("tbody", body)));
}

}  // namespace shardwright
