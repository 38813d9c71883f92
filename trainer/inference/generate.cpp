#include "trainer/inference/generate.h"

#include <algorithm>
#include <map>

#include "io/hash.h"
#include "io/log.h"
#include "io/progress.h"
#include "io/random.h"
#include "trainer/inference/answers.h"
#include "trainer/inference/decoder.h"
#include "trainer/inference/loaded_model.h"

namespace ballast {
namespace {

constexpr int64_t usual_batch_size = 64;
constexpr int64_t prompt_tokens_at_once = 2048;  // unless one sample is longer

std::vector<Prompt> prompts_of(const GenerationRequest& request, const TrainedModel& model,
                               const Tokenizer& tokenizer) {
  const Encoder encode = prompt_encoder(request.style, model.data(), model.files(), tokenizer,
                                        read_architecture(model.files(), 1).vocab_size());
  if (std::error_code absent; fs::equivalent(request.prompts, request.output, absent))
    throw InputError("-o {}: that is the file of prompts. Name another.", text_of(request.output));
  for (const auto* datasets : {&model.config().data.datasets, &model.config().data.test_datasets})
    for (std::error_code absent; const DatasetConfig& dataset : *datasets)
      if (fs::equivalent(dataset.path, request.output, absent))
        throw InputError("-o {}: that is the run's data. Name another.", text_of(request.output));
  if (std::error_code absent; request.output.extension() != ".jsonl" && fs::is_regular_file(request.output, absent) &&
                              !fs::is_empty(request.output, absent))
    throw InputError("-o {} exists, and isn't a .jsonl file. Name another, or remove it.", text_of(request.output));
  if (request.prompt.empty()) return read_prompts(request.prompts, encode);
  const Json record{{"prompt", request.prompt}};
  std::vector<int32_t> ids = encode(record).ids;
  if (ids.empty()) throw InputError("--prompt has no tokens. Give another.");
  return {{record, std::move(ids)}};
}

// A record's draws depend on the seed and on its fields, in whatever order, and not on its place in the file. Each
// repeat of a record draws anew, so that repeating it gives several samples.
std::vector<uint64_t> keys_of_draws(const std::vector<Prompt>& prompts, uint64_t seed) {
  std::map<uint64_t, uint64_t> repeats;
  std::vector<uint64_t> keys(prompts.size());
  for (size_t number = 0; number < keys.size(); ++number) {
    const uint64_t contents =
        checksum(nlohmann::json(prompts[number].record).dump(-1, ' ', false, Json::error_handler_t::replace));
    keys[number] = mix(mix(contents, seed), repeats[contents]++);
  }
  return keys;
}

// Adds all else that decides an answer, so that a saved one is never taken for that of another question.
std::vector<uint64_t> keys_of_answers(std::vector<uint64_t> keys, const std::vector<Prompt>& prompts,
                                      const GenerationRequest& request, const TrainedModel& model) {
  const uint64_t settings = checksum(fmt::format("{} {} {} {}", model.identity(), request.sampling.temperature,
                                                 request.sampling.top_p, request.max_tokens));
  for (size_t number = 0; number < keys.size(); ++number)
    keys[number] = mix(mix(keys[number], settings), checksum(std::as_bytes(std::span(prompts[number].ids))));
  return keys;
}

// Every rank takes its turn among the prompts that the first has no answer for.
std::deque<Question> own_questions(const World& world, const std::vector<Prompt>& prompts,
                                   const std::vector<uint64_t>& keys, const std::string& is_answered) {
  std::deque<Question> questions;
  for (int64_t number = 0, turn = 0; number < std::ssize(prompts); ++number)
    if (is_answered[number] == 0 && turn++ % world.size() == world.rank())
      questions.push_back({number, keys[number], prompts[number].ids});
  return questions;
}

// Gives each rank one micro-batch, which holds a token for each slot, or several prompts.
void set_slots(Job& job, int64_t slots) {
  const int64_t length = job.config.data.sequence_len;
  const int64_t rows = std::max(std::min(slots, prompt_tokens_at_once / length), divide_up(slots, length));
  job.inference = Inference{slots};
  job.config.loop.global_batch_size = rows * job.hardware.rank_count();
  TuningConfig& tuning = job.config.tuning;
  tuning.micro_batch_size = rows;
  tuning.wave_size = tuning.context_parallel_size = 1;
  tuning.batch_shares.assign(job.hardware.ranks.size(), 1);
}

// Takes the largest batch with which the weights stay on the devices. If they can't, each pass is slow whatever its
// batch, so it takes the largest that fits at all.
void choose_slots(Job& job, int64_t most) {
  const Auto<Offload> asked = job.config.tuning.offload_parameters;
  for (const Auto<Offload> offload : {Auto<Offload>(asked.value_or(Offload())), asked}) {
    job.config.tuning.offload_parameters = offload;
    for (int64_t slots = most; slots > 0; slots /= 2) {
      set_slots(job, slots);
      if (can_fit(job)) return;
    }
  }
}

void decode(const World& world, Decoder& decoder, int64_t count, std::optional<Answers>& answers) {
  Progress progress("Answering", Progress::Unit::count, count);
  const Stopwatch watch;
  int64_t done = 0;
  int64_t tokens = 0;
  while (world.largest(decoder.is_done() ? 0 : 1) > 0) {
    Json own = Json::array();
    for (const Question& it : decoder.advance())
      own.push_back({it.number, std::span(it.ids).subspan(it.prompt_tokens)});
    const std::vector<std::string> of_ranks = world.gather_to_first(own.dump());
    world.agree([&] {
      if (decoder.has_overflowed())
        throw Failure("The model's output isn't finite. Try --device cpu, which computes in fp32.");
      for (const std::string& finished : of_ranks) {
        for (const Json& answer : Json::parse(finished)) {
          answers.value().add(answer[0], answer[1]);
          tokens += std::ssize(answer[1]);
          ++done;
        }
      }
    });
    if (count > 1) progress.update(done);
  }
  if (count > 1) log::info("Generated {} answers, of {} tokens in all, in {:.2f} s", count, tokens, watch.seconds());
}

}  // namespace

void generate(const World& world, const GenerationRequest& request) {
  const std::unique_ptr<TrainedModel> source = TrainedModel::open(world, request.model);
  std::vector<Prompt> prompts;
  std::vector<uint64_t> keys;
  Decoding decoding{request.sampling, request.max_tokens};
  std::optional<Answers> answers;  // on the first rank
  std::string is_answered;
  world.agree([&] {
    const Tokenizer tokenizer = Tokenizer::of_model(source->files());
    prompts = prompts_of(request, *source, tokenizer);
    keys = keys_of_draws(prompts, request.sampling.seed);
    decoding.stop_ids = stop_ids(source->files());
    if (!world.is_first()) return;
    answers.emplace(prompts, keys_of_answers(keys, prompts, request, *source), tokenizer, decoding.stop_ids,
                    AnswerFormat{request.prompt.empty() || !request.output.empty(), request.shows_ids}, request.output);
    for (int64_t number = 0; number < std::ssize(prompts); ++number)
      is_answered.push_back(answers->has(number) ? 1 : 0);
  });
  is_answered = world.broadcast(is_answered);
  const std::string own_sum = std::to_string(checksum(std::as_bytes(std::span(keys))));
  const std::string first_sum = world.broadcast(own_sum);
  Survey survey(world, source->config());
  const int64_t count = std::ranges::count(is_answered, 0);
  std::optional<Job> job;
  world.agree([&] {
    if (own_sum != first_sum)
      throw InputError("{}: this rank reads other prompts than rank 0 does. Give all hosts the same file.",
                       text_of(request.prompts));
    const auto longest = std::ranges::max_element(prompts, {}, [](const Prompt& it) { return it.ids.size(); });
    job.emplace(source->job(std::ssize(longest->ids) + request.max_tokens, world.size(), survey.hardware, {}));
    const int64_t most =
        std::clamp<int64_t>(divide_up(count, world.size()), 1, request.batch_size.value_or(usual_batch_size));
    request.batch_size ? set_slots(*job, most) : choose_slots(*job, most);
  });
  const int64_t rows = job->global_batch_size() / world.size();
  LoadedModel model(world, std::move(survey), *source, std::move(*job),
                    request.batch_size ? "Lower --batch-size or --max-tokens" : "Lower --max-tokens");
  Decoder decoder(model.job(), model.passes(), rows, decoding, own_questions(world, prompts, keys, is_answered));
  decode(world, decoder, count, answers);
  world.on_first([&] {
    answers->finish();
    const int64_t cut = answers->cut_count();
    if (cut == 0) return;
    log::info("{} cut at {} tokens, which --max-tokens sets",
              prompts.size() == 1
                  ? "The answer was"
                  : fmt::format("{} of the {} answers {}", cut, prompts.size(), cut == 1 ? "was" : "were"),
              request.max_tokens);
  });
}

}  // namespace ballast
