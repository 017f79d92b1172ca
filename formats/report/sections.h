// The parts of the page, each without its heading. One with nothing to show is empty.
#pragma once

#include "formats/report/markup.h"
#include "formats/report/report.h"

namespace shardwright {

Markup StatusSection(const Report& report);
Markup ClustersSection(const Report& report);
Markup MeshSection(const Report& report);
Markup ModelSection(const Report& report);
Markup StepSection(const Report& report);
Markup CollectivesSection(const Report& report);
Markup FrontsSection(const Report& report);

// The class that gives a mesh axis its colour.
std::string AxisColour(const v1::Mesh& mesh, std::string_view axis);

// From style.css and script.js.
extern const std::string_view kReportStyle, kReportScript;

}  // namespace shardwright
