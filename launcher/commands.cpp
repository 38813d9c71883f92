#include "launcher/commands.h"

#include <unistd.h>

#include <algorithm>

#include "checkpoint/consolidate.h"
#include "checkpoint/inspect.h"
#include "checkpoint/run_rules.h"
#include "io/data/export.h"
#include "io/data/source.h"
#include "io/log.h"
#include "launcher/advise/advise.h"
#include "launcher/init.h"
#include "launcher/launch.h"
#include "launcher/local_hardware.h"
#include "launcher/report/report.h"
#include "launcher/status.h"
#include "launcher/submit/submit.h"
#include "trainer/model/model_notices.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/report.h"

namespace ballast {
namespace {

ExitStatus plan(const Arguments& arguments) {
  Config config = checkpoint::load_run_config(arguments.config_source(), ConfigUse::plan, arguments.has("fresh"));
  const ModelSources sources = fetch_model(config, hub::Parts::config);
  Architecture model = describe_model(config, sources);
  give_model_notices(model, config, sources);
  Hardware hardware = planned_hardware(config, arguments.count("ranks"));
  const Job job(config, std::move(model), std::move(hardware));
  for (const std::string& notice : job.notices()) log::info("{}", notice);
  const Plan chosen = make_plan(job);
  fmt::print("{}", (arguments.has("json") ? plan_json : plan_table)(job, chosen, config.loop.max_steps));
  std::fflush(stdout);
  if (!chosen.fits()) refuse_to_start(job, chosen);
  return ExitStatus::done;
}

void refuse_to_replace_input(const Config& config, const fs::path& output) {
  std::vector<fs::path> inputs{config.file};
  for (const Source& source : find_sources(config.data, hub::Lookup::cached))
    for (const Source::Part& part : source.parts)
      for (const DataFile& file : part.files) inputs.push_back(file.path);
  std::error_code absent;
  if (std::ranges::any_of(inputs, [&](const fs::path& input) { return fs::equivalent(input, output, absent); }))
    throw InputError("--export {}: the job reads that file. Name another.", text_of(output));
}

ExitStatus prepare(const Arguments& arguments) {
  const std::optional<int> shown = arguments.count("show");
  Config config = checkpoint::load_run_config(arguments.config_source(), ConfigUse::prepare, arguments.has("fresh"));
  const std::optional<std::string> exported = arguments.text("export");
  const ModelSources sources = fetch_model(config, hub::Parts::weights);
  const Architecture model = describe_model(config, sources);
  const PreparedData data = prepare_data_for(model, config, sources);
  log::info("{}", data.report);
  give_model_notices(model, config, sources, data.train);
  if (exported) {
    refuse_to_replace_input(config, *exported);
    export_samples(data.train, *exported);
  }
  if (shown) fmt::print("{}", show_samples(data, config, sources.model, *shown, isatty(STDOUT_FILENO) != 0));
  return ExitStatus::done;
}

std::optional<NumberType> number_type(const std::optional<std::string>& name) {
  if (!name) return {};
  for (const NumberType type : {NumberType::fp32, NumberType::bf16, NumberType::fp16})
    if (name_of(type) == *name) return type;
  throw InputError("--dtype must be fp32, bf16 or fp16, not \"{}\".", *name);
}

Rounding rounding_of(const std::string& name) {
  if (name == "stochastic") return Rounding::stochastic;
  if (name == "nearest") return Rounding::nearest;
  throw InputError("--rounding must be stochastic or nearest, not \"{}\".", name);
}

ExitStatus consolidate(const Arguments& arguments) {
  if (!arguments.has("output"))
    throw InputError("ballast consolidate: -o DIR is missing. Name a new folder for the result.");
  checkpoint::consolidate({arguments.operand(), *arguments.text("output"), arguments.has("merge"),
                           arguments.text("base-model").value_or(""), number_type(arguments.text("dtype")),
                           rounding_of(arguments.text("rounding").value_or("stochastic"))});
  return ExitStatus::done;
}

ExitStatus inspect(const Arguments& arguments) {
  const checkpoint::Inspection found = checkpoint::inspect(arguments.operand(), arguments.has("verify"));
  fmt::print("{}", arguments.has("json") ? found.json : found.text);
  return found.whole ? ExitStatus::done : ExitStatus::failed;
}

}  // namespace

std::vector<Command> all_commands() {
  using enum Option::Kind;
  const Option json{"json", flag, "", "print JSON"};
  const Option as_fresh{"fresh", flag, "",
                        "as for a new run, even if output_dir holds one that an older release began"};
  return {
      {{"init",
        "MODEL DATA",
        "print a first config for a model and some data, which fits this machine",
        "ballast init HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl -o lora.yaml",
        {{"output,o", value, "FILE", "write it to a new file"},
         {"name", value, "SUBSET", "of a data set that has several"},
         {"split", value, "SPLIT", "in place of train"}}},
       init},
      {config_syntax("plan", "show each rank's and node's memory, and the settings chosen, from config.json alone",
                     "ballast plan lora.yaml --set sequence_len=8192",
                     {json,
                      {"ranks,n", value, "RANKS", "plan for this many ranks on this machine, if there is no `cluster`"},
                      as_fresh}),
       plan},
      {config_syntax("advise", "list a few ways to run the job on this cluster, and print one of them as config",
                     "ballast advise lora.yaml", {json}),
       advise},
      {config_syntax("prepare", "fetch the model, and tokenise and pack the data, so that the job can run offline",
                     "ballast prepare lora.yaml --show 2",
                     {{"show", value, "N", "print N samples, with the trained tokens marked"},
                      {"export", value, "FILE", "write each training sample's input_ids and labels, as JSON Lines"},
                      as_fresh}),
       prepare},
      {train_syntax(), nullptr},
      {config_syntax("launch", "start the ranks, and start them again when one fails or the hosts change",
                     "ballast launch lora.yaml --hostfile hosts",
                     {{"ranks,n", value, "RANKS", "in all; otherwise one for each GPU, slot or task"},
                      {"hostfile", value, "FILE", "lines like `node1 slots=8`; it may be edited while the job runs"},
                      {"ranks-per-node", value, "N[,N...]", "in an allocation; a number for each component"},
                      {"follow-up", value, "SCRIPT", "a batch script to submit where Slurm won't requeue the job"},
                      {"groups", value, "N[,N...]",
                       "for the scripts of `submit`: this job is one of several, with these groups of cluster.nodes"},
                      fresh_option,
                      profile_option}),
       launch},
      {config_syntax("submit", "plan, fetch and prepare, then hand the job to Slurm and print its id",
                     "ballast submit lora.yaml --set slurm.time=12:00:00",
                     {{"dry-run", flag, "", "print the batch script, and neither fetch, prepare nor submit"},
                      {"prepare-in-job", flag, "", "leave tokenising the data to the job"},
                      {"sweep", Option::Kind::values, "'KEY=[A, B]'",
                       "a run for each value, in folders under output_dir; repeat it for a grid"},
                      fresh_option,
                      profile_option}),
       submit},
      {{"status",
        "RUN...",
        "say where the run in an output_dir stands, or compare several runs or those of a sweep",
        "ballast status outputs/run",
        {json}},
       status},
      {{"stop",
        "RUN",
        "save and stop the run or the sweep in an output_dir, or take it out of the queue",
        "ballast stop outputs/run",
        {{"no-wait", flag, "", "return as soon as the run has been asked"}}},
       stop},
      {{"report",
        "RUN...",
        "write one HTML page of a run's curves, memory, restarts and checkpoints, or one that compares several runs",
        "ballast report outputs/run",
        {{"output,o", value, "FILE", "in place of RUN/report.html, or for several runs comparison.html"}}},
       report},
      {eval_syntax(), nullptr},
      {generate_syntax(), nullptr},
      {{"consolidate",
        "PATH",
        "turn a checkpoint, or a run's newest, into a PEFT adapter or a Hugging Face model",
        "ballast consolidate outputs/run -o merged --merge",
        {{"output,o", value, "DIR", "the folder to write"},
         {"merge", flag, "", "merge the adapter into the base model"},
         base_model_option,
         {"dtype", value, "TYPE", "fp32, bf16 or fp16"},
         {"rounding", value, "HOW",
          "into bf16 or fp16: stochastic, the default, which keeps small updates, or nearest"}}},
       consolidate},
      {{"inspect",
        "PATH",
        "say what a checkpoint holds, and whether it is whole",
        "ballast inspect outputs/run --verify",
        {{"verify", flag, "", "check every byte"}, json}},
       inspect},
      {doctor_syntax(), nullptr},
  };
}

}  // namespace ballast
