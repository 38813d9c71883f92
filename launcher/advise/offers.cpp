#include "launcher/advise/offers.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <regex>

#include "io/error.h"
#include "trainer/plan/gpus.h"

namespace ballast {
namespace {

Words split(const std::string& text) {
  Words words;
  boost::split(words, text, boost::is_any_of(","));
  return words;
}

// The known GPUs that a name such as "a100", "nvidia_rtx_a6000" or "A100-SXM4-80GB" may mean, smallest first.
std::vector<std::string> models_named_by(const std::string& name) {
  if (std::regex_search(name, std::regex(R"(\dg\.\d+gb)"))) return {};  // a MIG slice is only a part of such a card
  std::vector<std::string> models;
  for (const Processor& gpu : known_gpus()) {
    const std::string stem = boost::erase_first_copy(gpu.name.substr(0, gpu.name.find('-')), "rtx");
    if (std::regex_search(name,
                          std::regex("(^|[^a-z0-9]|rtx|tesla)" + stem + "($|[^a-z0-9]|sxm|pcie)", std::regex::icase)))
      models.push_back(gpu.name);
  }
  return models;
}

void note(Offers& offers, const std::string& sentence) {
  if (std::ranges::count(offers.notes, sentence) == 0) offers.notes.push_back(sentence);
}

std::optional<Offer> offer_of(const slurm::PartitionNode& node, const std::string& type, int64_t gpus, Offers& offers) {
  Offer offer{{.gpus = gpus, .host_memory = node.status.memory, .partition = node.partition}, type, node.time_limit};
  std::vector<std::string> models = models_named_by(type);
  for (const std::string& feature : type.empty() ? split(node.features) : Words()) {
    if (!models.empty()) break;
    models = models_named_by(feature);
    offer.most.constraint = feature;
  }
  if (models.empty()) {
    note(offers, fmt::format("The {} GPUs in the partition {} are left out, as Ballast can't tell their model. "
                             "Describe them in cluster.nodes.",
                             type.empty() ? "unnamed" : type, node.partition));
    return {};
  }
  offer.most.gpu = models.front();
  if (models.size() == 1) return offer;
  for (const std::string& name : Words{type} + split(node.features)) {
    for (const std::string& model : models) {
      const std::string size = model.substr(model.find('-') + 1, 2);
      // Such as 80gb, a100-80 or vram80; but not sm_80 or cores32.
      const std::string pattern = fmt::format("^{0}gb?$|([av]100|volta|gpu|vram)(.*[^0-9])?{0}(g|$)", size);
      if (!std::regex_search(name, std::regex(pattern, std::regex::icase))) continue;
      std::string& constraint = offer.most.constraint;
      if (name != type && name != constraint) constraint += (constraint.empty() ? "" : "&") + name;
      offer.most.gpu = model;
      return offer;
    }
  }
  note(offers, fmt::format("Slurm doesn't give the size of the GPUs in the partition {}, so they are taken for the "
                           "smaller model, {}.",
                           node.partition, models.front()));
  return offer;
}

}  // namespace

Offers offers_in(const std::vector<slurm::PartitionNode>& nodes) {
  // Such as gpu:4, or gpu:a100:8(S:0-1),nic:1
  const std::regex gres(R"((?:^|,)gpu(?::([^:,(]+|\(null\)))?:(\d{1,4})(?=$|[,(]))");
  Offers offers;
  for (const slurm::PartitionNode& node : nodes) {
    if (!node.status.is_usable()) continue;
    for (std::sregex_iterator it(node.status.gres.begin(), node.status.gres.end(), gres), end; it != end; ++it) {
      const int64_t gpus = std::stoll(it->str(2));
      std::optional<Offer> offer =
          gpus > 0 ? offer_of(node, it->str(1) == "(null)" ? "" : it->str(1), gpus, offers) : std::nullopt;
      if (!offer) continue;
      const auto alike = std::ranges::find_if(offers.all, [&](const Offer& other) {
        offer->most.count = other.most.count;
        return offer->most == other.most && offer->gres_type == other.gres_type;
      });
      if (alike != offers.all.end()) {
        alike->most.count = std::min(alike->most.count + 1, node.most_nodes.value_or(alike->most.count + 1));
      } else {
        offer->most.count = 1;
        offers.all.push_back(*offer);
      }
    }
  }
  return offers;
}

Offers offers_for(const Config& config) {
  Offers offers;
  for (const NodeGroup& group : config.hardware.nodes) offers.all.push_back({group});
  if (!offers.all.empty()) return offers;
  std::vector<slurm::PartitionNode> nodes;
  try {
    nodes = slurm::query_partitions();
  } catch (const Failure& failure) {
    throw InputError("{}\nRun this on a login node, or describe the nodes in the config's cluster.nodes.",
                     failure.what());
  }
  if (const auto named = config.launch.slurm.find("partition"); named != config.launch.slurm.end())
    std::erase_if(nodes, [&](const auto& it) { return std::ranges::count(split(named->second), it.partition) == 0; });
  offers = offers_in(nodes);
  // A group's constraint replaces the one in `slurm`, so it must include that.
  const auto own = config.launch.slurm.find("constraint");
  for (Offer& offer : offers.all)
    if (own != config.launch.slurm.end() && !offer.most.constraint.empty())
      offer.most.constraint +=
          own->second.find('|') == std::string::npos ? "&" + own->second : "&(" + own->second + ")";
  return offers;
}

}  // namespace ballast
