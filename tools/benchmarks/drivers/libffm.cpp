// Arguments: libffm's model, and rows in its format. Only the scoring of the parsed rows is timed.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <sstream>
#include <vector>

#include "ffm.h"

int main(int, char **argv) {
    ffm::ffm_model model = ffm::ffm_load_model(argv[1]);
    std::vector<ffm::ffm_node> nodes;
    std::vector<size_t> starts{0};
    std::ifstream file(argv[2]);
    for (std::string line; std::getline(file, line); starts.push_back(nodes.size())) {
        std::istringstream items(line.substr(1));
        char colon;
        for (ffm::ffm_node node; items >> node.f >> colon >> node.j >> colon >> node.v;) nodes.push_back(node);
    }
    double best = 1e300;
    for (int pass = 0; pass < 5; pass++) {
        auto start = std::chrono::steady_clock::now();
        for (size_t row = 1; row < starts.size(); row++)
            ffm::ffm_predict(nodes.data() + starts[row - 1], nodes.data() + starts[row], model);
        best = std::min(best, std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
    }
    std::cout << best / (starts.size() - 1) << "\n";
}
