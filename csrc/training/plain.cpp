// The CPU engine for SGD and for full gradients.
#include "training/cpu/stepper.h"

namespace crf::training::cpu {

template std::unique_ptr<Engine<float>> make_engine<float>(const Task<float>&, const Rule<float>&,
                                                           const Threads&);

}  // namespace crf::training::cpu
