// The CPU engine for SGD and for full gradients.
#include "training/cpu/stepper.h"

namespace crf::training::cpu {

template std::unique_ptr<Engine<float>> make_engine<float>(const Task<float>&, const Rule<float>&,
                                                           const Threads&);
template std::unique_ptr<Engine<double>> make_engine<double>(const Task<double>&,
                                                             const Rule<double>&, const Threads&);

}  // namespace crf::training::cpu
