#include "formats/report/report.h"
#include "formats/report/sections.h"
#include "formats/text/plan_terms.h"

namespace shardwright {

std::string ToHtml(const Report& report) {
  struct Part {
    const char *id, *title;
    Markup (*draw)(const Report&);
  };
  Markup links;
  Markup sections;
  for (const auto& [id, title, draw] :
       {Part{"summary", "Summary", StatusSection}, Part{"clusters", "Clusters", ClustersSection},
        Part{"mesh", "Mesh", MeshSection}, Part{"step", "Step", StepSection},
        Part{"collectives", "Collectives", CollectivesSection},
        Part{"fronts", "Fronts", FrontsSection}, Part{"model", "Model", ModelSection}}) {
    const Markup content = draw(report);
    if (content.html().empty()) continue;
    links += Tag("a", title, {{"href", std::string("#") + id}});
    sections += Tag("section", Tag("h2", title) + content, {{"id", id}, {"tabindex", "-1"}});
  }
  const std::string title = Title(report.plan);
  const Markup head =
      Tag("meta", {}, {{"charset", "utf-8"}}) +
      Tag("meta", {}, {{"name", "viewport"}, {"content", "width=device-width, initial-scale=1"}}) +
      Tag("meta", {},
          {{"http-equiv", "Content-Security-Policy"},
           {"content",
            "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"}}) +
      Tag("title", title) + Tag("style", Markup::Trusted(kReportStyle));
  const Markup body =
      Tag("header", Tag("h1", title) + Tag("nav", links)) + Tag("main", sections) +
      Tag("footer", "Made by Shardwright. Every time and size here is predicted, not measured.") +
      Tag("script", Markup::Trusted(kReportScript));
  return "<!doctype html>\n" +
         Tag("html", Tag("head", head) + Tag("body", body), {{"lang", "en"}}).html() + "\n";
}

}  // namespace shardwright
