#include "trainer/inference/loaded_model.h"

#include "io/progress.h"
#include "trainer/doctor/checks.h"
#include "trainer/shard/load.h"

namespace ballast {
namespace {

Plan fitting_plan(const Job& job, std::string_view remedy) {
  Plan plan = make_plan(job);
  if (plan.fits()) return plan;
  throw SharedError(
      ExitStatus::does_not_fit,
      fmt::format("The model doesn't fit here, by {}. {}, or share the model between more ranks with `mpirun -n N "
                  "ballast ...`.",
                  format_bytes(std::max({plan.device_shortfall, plan.host_shortfall, plan.disk_shortfall})), remedy));
}

}  // namespace

LoadedModel::LoadedModel(const World& world, Survey survey, TrainedModel& source, Job job, std::string_view remedy)
    : job_(std::move(job)), plan_(fitting_plan(job_, remedy)), balancer_(Balancer::of(job_, plan_)) {
  const DeviceSetup setup =
      doctor::checked(world, survey.setup_of(world.rank(), job_.config), job_.compute_type(world.rank()), true);
  world.agree([&] { device_ = make_device(setup); });
  rank_.emplace(world, job_, plan_, *device_, std::move(survey.links));
  load_shards(*rank_, false, [&](const Tensor& tensor, int64_t first, std::span<float> into) {
    source.read(job_, tensor, first, into);
  });
  passes_.emplace(*rank_, balancer_.split());
}

}  // namespace ballast
